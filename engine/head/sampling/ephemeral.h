/* Ephemeral samplers: copies of a run's weights that a client samples from without naming a checkpoint, as
 * save_weights_and_get_sampling_client does. The option --unnamed-samplers and the messages call them unnamed.
 *
 * An RL loop makes one at every step, so they start out in the workers' memory alone and are written to files only
 * later. An unsaved sampler that is no longer loaded can be rebuilt only by replaying its run. */
#pragma once

#include "engine/head/state.h"

/* Makes an ephemeral sampler of the run's current weights. In a replay, it does so only if the sampler is still
 * needed. */
bool ephemeral_create(struct run *run, const struct sampler_record *record, bool is_replay, struct error *err);

/* Retires the least recently used of the run's ephemeral samplers, down to the number that a run may keep. A client
 * never says that it is done with one. */
void ephemeral_retire_surplus(struct run *run);

/* Saves the run's unsaved samplers that were made up to journal entry `through`, and of later ones all but the
 * newest few. */
bool ephemeral_save(struct run *run, int64_t through, struct error *err);

/* Leaves a run that is about to unload with no unsaved sampler in memory: drops them if all are idle, and otherwise
 * saves them. Returns false if that could not be done, and the run must then stay loaded. */
bool ephemeral_prepare_unload(struct run *run);

/* Fails the samples that wait for a replay of the run. */
void ephemeral_fail_unrestorable(struct run *run, const struct error *cause);
