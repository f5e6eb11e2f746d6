/* A snapshot is a run's weights and optimizer state in a file. It bounds how much of the journal has to be kept and
 * replayed.
 *
 * Weights and optimizer state change only at a step, so a copy taken at any time is the run as of its last step. The
 * gradient since then is rebuilt by replay. The run waits only while a worker makes the copy; a second task writes
 * it. */
#pragma once

#include "engine/head/state.h"

enum snapshot_urgency {
    SNAPSHOT_IF_DUE, /* if enough work has been done since the last snapshot */
    SNAPSHOT_NOW,    /* if any step has been taken since */
};

/* Starts a snapshot if one is needed, and returns whether one is in progress. Only the run's task may call this.
 * That task is woken when the snapshot ends. */
bool snapshots_begin(struct run *run, enum snapshot_urgency urgency);

/* The function of a run's writer task; `owner` is the run. It writes the snapshot that was begun, if any, and saves
 * or retires the ephemeral samplers that would otherwise pile up in memory. */
void snapshots_writer_task(void *owner);
