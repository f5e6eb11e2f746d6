/* One thread for each replica, which keeps it decoding, slice after slice, for as long as it has orders. */
#pragma once

#include "engine/head/state.h"

struct decode_scheduler *decode_scheduler_create(struct group *group, struct error *err);

/* Once the engine is stopping. Unfinished orders are dropped: their clients will ask again. */
void decode_scheduler_destroy(struct decode_scheduler *scheduler);

/* With the engine's lock held. Gives an order whose sampler is on the workers to the active replica with the least to
 * do. */
void decode_scheduler_add(struct decode_scheduler *scheduler, struct pending_sample *pending);

/* With the engine's lock held, after a replica's state has changed. */
void decode_scheduler_wake(struct decode_scheduler *scheduler);

/* With the engine's lock held. Stops work on the order of that future, if one of them has it. */
void decode_scheduler_cancel(struct decode_scheduler *scheduler, const struct tenant *tenant, const char *future);
