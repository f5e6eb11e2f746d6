/* Computes a run's forward and forward_backward requests: chooses the replicas, cuts the request into micro-batches,
 * and hands them to the train scheduler. Only the run's task may call these functions. */
#pragma once

#include "engine/head/state.h"
#include "engine/store/journal.h"

enum training_outcome {
    TRAINING_DONE,
    TRAINING_FAILED,
    TRAINING_NEEDS_MORE_MEMORY, /* other runs' adapters were in the way: unload, be admitted anew and try again */
};

/* Computes a request and waits for its result. Unless that is TRAINING_DONE, some micro-batches may have added to
 * the gradient all the same.
 *
 * A step's forward_backward requests keep the replicas of the first, unless one of those drains. `usage` is set to what
 * the journal needs to know of them. If `usage->replicas` is not 0 on entry, this is a replay, which uses as many, if
 * the group still has them, and then gives the same bits. */
enum training_outcome training_compute(struct run *run, const struct train_request *training,
                                       struct replica_usage *usage, struct arena *arena, struct train_result *out,
                                       struct error *err);

/* Lets the step's replicas park again. Call once the gradient has been applied or discarded. */
void training_end_step(struct run *run);

/* Reduces the gradient onto one active replica if any of its replicas is draining. Call between requests. */
void training_move_gradient(struct run *run);
