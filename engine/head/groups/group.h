/* A group is a set of like replicas that serve one model. Its scaler thread wakes and parks them: see scaling.h. */
#pragma once

#include "base/thread.h"
#include "engine/head/engine.h"
#include "engine/head/groups/scaling.h"
#include "engine/head/tasks.h"
#include "engine/resources/budget.h"

#include <stdatomic.h>

/* The fields that change are guarded by the engine's lock. */
struct group {
    struct engine *engine;
    const struct group_options *options;
    const struct served_model *model;
    struct workers *workers;
    struct decode_scheduler *decode_scheduler;
    struct scaling scaling;
    struct budget resource_budget; /* the custom resources that runs claim */
    struct budget memory_budget;   /* the adapter memory that runs and busy samplers claim; idle ones use the rest */
    struct {
        size_t memory;          /* bytes of the samplers that are loaded or being loaded */
        int dropping;           /* samplers that `memory` no longer counts, and that are still being dropped */
        double next_save;       /* after a failed save, no sampler is saved for eviction before this time */
        pthread_cond_t changed; /* signalled when a sampler has been saved or dropped */
        struct task eviction;   /* evicts samplers while the group is over its memory budget */

        /* These belong to sampling/turns.c. */
        TAILQ_HEAD(, sampler) queue; /* those that have a turn or wait for one, in the order in which they asked */
        int holding_turns;
        size_t claimed; /* their part of what `memory_budget` has granted */
        struct task turns;
    } samplers;
    struct train_scheduler *train_scheduler;
    atomic_bool no_active_replica; /* the last replica is draining or parked, so every adapter has to be unloaded */
    struct error wake_failure;     /* why the last wake failed; the message is empty if it did not */

    struct thread scaler;
    pthread_cond_t changed;
};

/* The replicas that share a request or a step, as indexes within the group, in rising order. */
struct replica_set {
    int count;
    int *replicas;
};

bool group_start(struct group *group, struct engine *engine, const struct group_options *options, struct error *err);

/* Call these once the engine is stopping. group_stop ends the scaler, withdraws the spare commands, and wakes the
 * threads that wait for a replica. group_free comes last, when nothing uses the group. */
void group_stop(struct group *group);
void group_free(struct group *group);

/* Gives a set of active replicas, and keeps them from parking until they are released. It waits until at least one is
 * active, and fails if the engine is stopping.
 *
 * With `exactly`, it waits for `wanted` replicas as long as there are parked ones to wake, and takes no more. Without,
 * it takes all that are active, however many that is, and only asks the scaler to wake up to `wanted`. */
bool group_acquire_replicas(struct group *group, int wanted, bool exactly, struct replica_set *out, struct error *err);
void group_release_replicas(struct group *group, struct replica_set *set);

/* Returns the bytes that an adapter takes on each worker. */
size_t group_adapter_memory(const struct group *group, const struct lora_config *lora, bool trainable);

/* Sends a COMMAND_CREATE or COMMAND_COPY, after waking a replica if none is active. Returns the new adapter's
 * handle, or 0 if any worker failed, in which case none keeps the adapter. */
uint64_t group_create_adapter(struct group *group, struct command command, struct error *err);
void group_drop_adapter(struct group *group, uint64_t adapter);

/* Call the functions below with the engine's lock held. */

/* Tells the scaler that queued work could use this many active replicas. */
void group_want(struct group *group, int replicas);

/* Counts a piece of work as starting or ending on a replica. A busy replica does not park. */
void group_set_busy(struct group *group, int replica, bool busy);

/* Returns whether any replica of the set is draining. */
bool group_is_draining(const struct group *group, const struct replica_set *set);

/* Updates how many replicas must stay active to provide the granted resources. Call after a claim is made or freed. */
void group_update_needed_for_claims(struct group *group);
