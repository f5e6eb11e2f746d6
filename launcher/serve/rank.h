/* One rank of a serving job, from start-up to its role. */
#pragma once

#include "api/listener.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/rank_placement.h"
#include "model/files/hub.h"
#include "model/memory/plan.h"

/* For a worker that has so much memory beside its weights. */
static inline struct memory_limits limits_of(const struct options *options, size_t spare, bool on_gpu)
{
    struct memory_limits given = {0, options->activation_memory, options->kv_cache_memory, options->adapter_memory};
    return memory_limits_make(spare, on_gpu, given);
}

struct rank {
    struct options options;
    struct communicator *world;
    struct communicator *group, *replica; /* NULL on a head that does not compute */
    hwloc_topology_t topology;
    struct placed_rank placed;
    struct hub hub;
    struct model_config configs[MAX_GROUPS]; /* as the head read them */
    struct model_location locations[MAX_GROUPS];

    /* On the head. */
    struct rank_placement placement;
    struct store *store;
    struct listener listener;
    bool resizing;
};

/* Collective. Gives the head every host and rank of the job, for its seating. */
bool rank_discover_hosts(struct rank *rank, struct error *err);

/* Takes the state directory and the port. */
bool head_open(struct rank *rank, struct error *err);

/* Serves until asked to stop, and dismisses the workers in any case. */
bool head_serve(struct rank *rank, struct error *err);

/* A thread's function, whose argument is the rank. It returns when the head dismisses it. */
void *worker_serve(void *argument);

/* Which of a model's files must be had from the hub. */
static inline enum hub_files rank_needed_files(const struct rank *rank)
{
    return rank->options.random_weights ? HUB_CONFIG : HUB_EVERYTHING;
}
