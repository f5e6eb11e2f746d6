/* A run works through its journal, one entry a turn. Restoring it after a restart, an eviction or a failure is the same
 * walk, begun at its snapshot: answered entries are replayed in silence, and pending ones are answered. */
#pragma once

#include "engine/head/state.h"

struct run *run_add(struct engine *engine, const struct run_record *record, struct group *group, struct error *err);

/* The group that an existing run belongs on. */
struct group *run_find_group(struct engine *engine, const struct run_record *record, struct error *err);

/* Whether the run should be poked though it has no new request: to be snapshotted, to leave a replica or the workers,
 * or to end. Ask with the engine's lock held. */
bool run_needs_housekeeping(const struct run *run);

/* Drops the run's adapter. The next request restores it. Only for the run's task. */
void run_unload(struct run *run);
