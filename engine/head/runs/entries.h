/* Takes a run's journal entries: executes each one and stores its answer, or replays one that was answered before. Only
 * the run's task may call these functions. */
#pragma once

#include "engine/head/runs/execute.h"

/* Takes `execution->entry`, for a run that is loaded. A request that fails is answered with its error. This function
 * itself fails only if the entry is damaged, or was applied before and cannot be replayed. */
bool entries_take(struct execution *execution, struct error *err);

/* Answers all of the run's pending entries with the error, without executing them. */
void entries_fail_pending(struct run *run, const struct error *cause);

void entries_free_execution(struct execution *execution);
