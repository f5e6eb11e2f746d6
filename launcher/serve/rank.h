/* The state of one rank of a serving job, and the steps that take it from start-up to being the head or a worker. */
#pragma once

#include "api/listener.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/rank_placement.h"
#include "model/files/hub.h"

struct rank {
    struct options options;
    struct communicator *world;
    struct communicator *group, *replica, *stage, *pipeline; /* NULL on a head that does not compute */
    hwloc_topology_t topology;
    struct placed_rank placed; /* this rank's part of the placement */
    struct hub hub;
    struct model_config configs[MAX_GROUPS]; /* by group, as the head read them */
    struct model_location locations[MAX_GROUPS];

    /* Only the head uses the remaining fields. */
    struct rank_placement placement;
    struct store *store;
    struct listener listener;
    bool resizing; /* the job is stopping in order to restart at another size */
};

/* Fills in the hosts and ranks of the head's `placement`, and loads every rank's `topology`. The call is collective. */
bool rank_discover_hosts(struct rank *rank, struct error *err);

/* Locks and opens the state directory, and opens the listening port. */
bool head_open(struct rank *rank, struct error *err);

/* Serves until a stop is requested. Tells the workers to exit, whether or not it succeeds. */
bool head_serve(struct rank *rank, struct error *err);

/* Runs the worker until the head tells it to exit. `argument` is the struct rank, so that a thread can start here. */
void *worker_serve(void *argument);

/* Returns which of a model's files must be fetched from the hub. */
static inline enum hub_files rank_needed_files(const struct rank *rank)
{
    return rank->options.random_weights ? HUB_CONFIG : HUB_EVERYTHING;
}
