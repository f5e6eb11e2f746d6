/* Marks on the samples that the workers are computing, so that one which kills them is recognised when its client sends
 * it again. Samples are not journalled and may not wait for the database, so these go to a small file that is never
 * synced. Losing a mark costs only another try. Any thread may call these functions. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

struct crash_counters;

/* Every mark that is still set counts as one more crash for its key. */
struct crash_counters *crash_counters_open(struct store *store, struct error *err);
void crash_counters_close(struct crash_counters *counters);

/* How many jobs in a row have died with this key marked. */
int crash_counters_get(struct crash_counters *counters, uint64_t key);
void crash_counters_begin(struct crash_counters *counters, uint64_t key);
void crash_counters_end(struct crash_counters *counters, uint64_t key);
