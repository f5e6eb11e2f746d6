/* Marks on the samples that the workers are computing, so that one which kills them is recognised when its client sends
 * it again. Samples are not journalled and may not wait for the database, so these go to a small file that is never
 * synced. Losing a mark costs only another try. Any thread may call these functions. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

struct marks;

/* Every mark that is still set counts as one more crash for its key. */
struct marks *marks_open(struct store *store, struct error *err);
void marks_close(struct marks *marks);

/* How many jobs in a row have died with this key marked. */
int marks_crashes(struct marks *marks, uint64_t key);
void marks_set(struct marks *marks, uint64_t key);
void marks_clear(struct marks *marks, uint64_t key);
