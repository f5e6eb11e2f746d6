/* One thread for each replica, which keeps it decoding, slice after slice, for as long as it has orders. */
#pragma once

#include "engine/head/state.h"

struct feeders *feeders_create(struct group *group, struct error *err);

/* Once the engine is stopping. Unfinished orders are dropped: their clients will ask again. */
void feeders_destroy(struct feeders *feeders);

/* With the engine's lock held. Gives an order whose sampler is on the workers to the active replica with the least to
 * do. */
void feeders_add(struct feeders *feeders, struct order *order);

/* With the engine's lock held, after a replica's state has changed. */
void feeders_reconsider(struct feeders *feeders);

/* With the engine's lock held. Stops work on the order of that future, if one of them has it. */
void feeders_cancel(struct feeders *feeders, const struct tenant *tenant, const char *future);
