/* A group of like replicas, and the thread that wakes and parks them. */
#pragma once

#include "base/thread.h"
#include "engine/head/engine.h"
#include "engine/head/groups/scaling.h"
#include "engine/head/tasks.h"
#include "engine/resources/budget.h"

#include <stdatomic.h>

/* Under the engine's lock, except for what never changes. */
struct group {
    struct engine *engine;
    const struct group_options *options;
    const struct served_model *model;
    struct workers *workers;
    struct decode_scheduler *decode_scheduler;
    struct scaling scaling;
    struct budget resource_budget; /* of the resources that runs ask for */
    struct budget memory_budget;   /* of memory for their adapters */
    struct {
        size_t memory;          /* of those that the workers hold, or are about to */
        int leaving;            /* which that no longer counts, and the workers have yet to drop */
        double next_save;       /* after one has failed, none is saved to make room before this time */
        pthread_cond_t changed; /* one has been saved, or dropped */
        struct task trimming;
    } samplers;
    struct train_scheduler *train_scheduler;
    atomic_bool no_active_replica; /* its last replica is draining, so every adapter has to leave */

    struct thread scaler;
    pthread_cond_t changed;
};

/* The replicas that share a piece of work, in rising order. */
struct replica_set {
    int count;
    int *replicas;
};

bool group_start(struct group *group, struct engine *engine, const struct group_options *options, struct error *err);

/* Once the engine is stopping: the first ends all waiting, and the second is for when nothing uses the group. */
void group_stop(struct group *group);
void group_free(struct group *group);

/* Holds the active replicas, of which it waits for one. It asks for `wanted`; with `exactly`, it also waits for that
 * many if they can be had, and takes no more. Fails if the engine is stopping. */
bool group_acquire_replicas(struct group *group, int wanted, bool exactly, struct replica_set *out, struct error *err);
void group_release_replicas(struct group *group, struct replica_set *set);

/* The bytes that an adapter takes on each worker. */
size_t group_adapter_memory(const struct group *group, const struct lora_config *lora, bool trainable);

/* Makes an adapter on every worker or on none, and returns its handle or 0. It wakes a replica if need be. */
uint64_t group_create_adapter(struct group *group, struct command command, struct error *err);
void group_drop_adapter(struct group *group, uint64_t adapter);

/* The rest are called with the engine's lock held. */

void group_want(struct group *group, int replicas);
void group_set_busy(struct group *group, int replica, bool busy);
bool group_is_draining(const struct group *group, const struct replica_set *set);

/* Call after a claim on the budget has been made or freed. */
void group_count_admitted(struct group *group);
