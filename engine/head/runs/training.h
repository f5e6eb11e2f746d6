/* A training request, piece by piece on the replicas. */
#pragma once

#include "engine/head/state.h"
#include "engine/store/journal.h"

enum training_outcome {
    TRAINING_DONE,
    TRAINING_FAILED,
    TRAINING_NEEDS_MORE_MEMORY, /* other runs' adapters were in the way: unload, be admitted anew and try again */
};

/* After a failure, or if the server is stopping, some pieces may have added to the gradient. If other adapters were in
 * the way, it sets the residence's `needs_more_memory`: the request can be tried again once the run has been admitted
 * anew.
 *
 * A step's training stays on the replicas that it began on. `usage` notes them for the journal; if it has a count
 * already, this is a replay, which follows it and so gives the same bits. */
enum training_outcome training_run(struct run *run, const struct train_request *training, struct replica_usage *usage,
                                   struct arena *arena, struct train_result *out, struct error *err);

/* Once the gradient has been used or is gone. */
void training_end_step(struct run *run);

/* Between requests: moves the gradient off any replica that is draining. */
void training_leave_draining(struct run *run);
