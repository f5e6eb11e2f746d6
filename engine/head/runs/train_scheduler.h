/* The train scheduler sends a group's replicas the micro-batches of its train jobs, on the threads of a dispatcher
 * (groups/dispatcher.h). train_queue.h says what goes into a command. A long request delays a short one by one command
 * at most. */
#pragma once

#include "engine/head/state.h"
#include "model/train/micro_batch_plan.h"

/* A training request that has been cut into micro-batches, with the buffers for its results. */
struct train_job {
    struct run *run;
    const struct replica_set *replica_set; /* a micro-batch's `replica` is an index into this set */
    const struct train_request *training;
    struct micro_batch_plan plan;
    struct datum *ordered; /* the datums in the plan's order */
    size_t *starts;        /* where each datum's outputs start, in the request's order, and then their total */
    float *outputs;
    bool *computed;                  /* for each micro-batch */
    bool may_overcommit;             /* a pass may exceed the worker's memory pool: see model/memory/pool.h */
    struct memory_shortage shortage; /* set if a pass was refused for lack of memory */
};

struct train_scheduler *train_scheduler_create(struct group *group, struct error *err);

/* Call once the dispatcher has stopped. */
void train_scheduler_destroy(struct train_scheduler *scheduler);

/* Queues the job's micro-batches, and waits until all are computed and their outputs stored. After a failure, or if
 * the server is stopping, some of them may have added to the gradient. Calling it again computes only the others. */
bool train_scheduler_compute(struct train_scheduler *scheduler, struct train_job *job, struct arena *arena,
                             struct error *err);
