/* A run's task, which carries out the actions of its state machine (lifecycle.h).
 *
 * The task takes one journal entry each time it runs. Restoring a run after a restart, an eviction or a failure uses
 * the same loop, begun at the run's snapshot: entries that were answered before are replayed, and pending ones
 * follow. */
#pragma once

#include "engine/head/state.h"

/* Adds a run to the engine's table. With a NULL group the run is RUN_UNSERVED. */
struct run *run_add(struct engine *engine, const struct run_record *record, struct group *group, struct error *err);

/* Returns a group that has the stored run's base weights and resources, if possible the one that it was on before. */
struct group *run_find_group(struct engine *engine, const struct run_record *record, struct error *err);

/* Moves the run's state. Call with the engine's lock held. An event that the state does not allow is a bug, and ends
 * the job, which then recovers from the journal. */
void run_move(struct run *run, enum run_event event);

/* Returns whether the run's task has something to do even without a new request, such as unloading or ending. Call with
 * the engine's lock held. */
bool run_needs_housekeeping(const struct run *run);

/* Drops the run's adapter from the workers without a snapshot. The next request restores the run. Only the run's task
 * may call this. */
void run_unload(struct run *run);
