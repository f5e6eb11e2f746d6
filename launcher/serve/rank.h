/* One rank of a serving job, from start-up to its role. */
#pragma once

#include "api/listener.h"
#include "engine/store/store.h"
#include "launcher/options.h"
#include "launcher/serve/placement.h"
#include "model/files/hub.h"

struct rank {
    struct options options;
    struct layout layout;
    struct communicator *world;
    struct communicator *workers, *replica; /* NULL on a head that does not compute */
    struct placement placement;
    struct model_config config; /* as the head read it */
    struct model_location location;
    struct hub hub;
    struct placement_summary *placements; /* of every rank */

    /* On the head. */
    struct store *store;
    struct listener listener;
};

/* Takes the state directory and the port. */
bool head_claim(struct rank *rank, struct error *err);

/* Serves until asked to stop, and dismisses the workers in any case. */
bool head_serve(struct rank *rank, struct error *err);

/* A thread's function, whose argument is the rank. It returns when the head dismisses it. */
void *worker_serve(void *rank);
