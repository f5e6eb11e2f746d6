/* Snapshots, which bound how much of a journal has to be kept and replayed.
 *
 * Weights and moments change only at a step, so a copy taken at any time stands at the last step, and the gradient
 * since is replayed. The run waits only for the worker to make that copy. */
#pragma once

#include "engine/head/state.h"

enum snapshot_urgency {
    SNAPSHOT_IF_DUE, /* if enough work has been done since the last snapshot */
    SNAPSHOT_NOW,    /* if any step has been taken since */
};

/* Starts one if it is due or, with `now`, if there is any step to save. Returns whether one is in progress. Only for
 * the run's task, which is poked when it ends. */
bool snapshots_begin(struct run *run, enum snapshot_urgency urgency);

/* The run's saving task: it writes that snapshot, and the unnamed samplers that would otherwise pile up in memory. */
void snapshots_save(void *owner);
