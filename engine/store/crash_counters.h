/* Counts the crashes during which a request was being computed, so that a request which crashes the server every time
 * can be told from the others and given up.
 *
 * Samples are not journalled and may not wait for the database, so the counters are in a small file (`marks`) that
 * is never synced. Losing a count costs only another try. Any thread may call these functions.
 *
 * Not every end of the job is a crash. If the head saw a rank fail, it counts as one. If the head just vanished, it was
 * most likely killed from outside, by a user, the scheduler or a power loss. That could also have been the kernel's
 * answer to a request that takes too much memory, so two such ends count as one crash. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

struct crash_counters;

/* Opens the file. The last job's end is counted against every request that the file still shows as in progress. */
struct crash_counters *crash_counters_open(struct store *store, struct error *err);
void crash_counters_close(struct crash_counters *counters);

/* Returns how many times in a row the server crashed while the request with this key was in progress. */
int crash_counters_get(struct crash_counters *counters, uint64_t key);
void crash_counters_set(struct crash_counters *counters, uint64_t key, int crashes);

/* Call these two when the workers begin and end the request. Ending it resets its count. */
void crash_counters_begin(struct crash_counters *counters, uint64_t key);
void crash_counters_end(struct crash_counters *counters, uint64_t key);

/* Notes that the job is about to end because a rank has failed. A signal handler may call this. */
void crash_counters_note_failure(void);
