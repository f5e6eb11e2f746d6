/* Counts the crashes during which a sample was being computed, so that a sample which crashes the workers is
 * recognised when its client sends it again.
 *
 * Samples are not journalled and may not wait for the database, so the counters are in a small file (`marks`) that
 * is never synced. Losing a count costs only another try. Any thread may call these functions. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

struct crash_counters;

/* Opens the file. Every sample that it still shows as in progress gets one more crash. */
struct crash_counters *crash_counters_open(struct store *store, struct error *err);
void crash_counters_close(struct crash_counters *counters);

/* Returns how many times in a row the server crashed while the sample with this key was in progress. */
int crash_counters_get(struct crash_counters *counters, uint64_t key);

/* Call these two when the workers begin and end the sample. Ending it resets its count. */
void crash_counters_begin(struct crash_counters *counters, uint64_t key);
void crash_counters_end(struct crash_counters *counters, uint64_t key);
