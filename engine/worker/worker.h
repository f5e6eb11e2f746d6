/* A worker loads its shard of the model, reports to the head, and then carries out the head's commands
 * (engine/command.h), one at a time. */
#pragma once

#include "engine/command.h"
#include "model/model.h"

struct worker_options {
    struct communicator *world, *replica;
    struct communicator *group; /* the group's ranks, replica after replica */
    struct model_options model; /* `model.device` is NULL if this rank has already failed */
    struct error failure;       /* that failure */
    const char *device_reason;  /* why this kind of device was chosen, for the head's log */
};

/* Returns after COMMAND_EXIT. A failure to load the model goes to the head in the report, and the head announces it. */
void worker_run(const struct worker_options *options);
