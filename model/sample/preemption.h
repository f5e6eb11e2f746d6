/* Decides which sequences lose their pages when the KV cache is short. A preempted sequence is computed again later,
 * which by batch invariance changes no result.
 *
 * A tenant may fill the cache while nobody else needs it, but it is sure only of an equal share. Within a tenant, the
 * youngest sequences go first. job_queues.h describes the one sequence that has priority over these rules. */
#pragma once

#include "model/sample/cache.h"
#include "model/sample/job_queues.h"

/* Collective. Does cache_reserve for a sequence, after preempting as many others as it needs to and may. Returns false
 * if that is not enough. A sequence that must leave `spare` pages preempts none of its own tenant's. */
bool preemption_make_room(struct cache *cache, const struct job_queues *queues, const struct sequence *sequence,
                          int spare);

/* Preempts sequences of the tenants that hold the most, until the rest fit in `limit` bytes. */
void preemption_shrink(struct cache *cache, const struct job_queues *queues, size_t limit);
