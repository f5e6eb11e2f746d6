/* A worker: it loads its slice of the model, reports to the head, and then does as it is told. */
#pragma once

#include "engine/command.h"
#include "model/model.h"

struct worker_options {
    struct communicator *world, *replica;
    struct communicator *group; /* replica after replica */
    struct model_options model; /* its device is NULL if this rank has already failed, */
    struct error failure;       /* for this reason */
    const char *device_reason;
};

/* Returns when the head says so. A failure to start is the head's to announce. */
void worker_run(const struct worker_options *options);
