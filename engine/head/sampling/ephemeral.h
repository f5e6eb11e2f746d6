/* The samplers that a run publishes without a name. Until one has a file, only a replay of the run can bring it back.
 */
#pragma once

#include "engine/head/state.h"

/* Makes an unnamed sampler of the run's present weights. In a replay, it does so only if that is still needed. */
bool ephemeral_create(struct run *run, const struct sampler_record *record, bool replays, struct error *err);
/* A client never says that it is done with a sampler. So a run keeps only so many unnamed ones: those used last. */
void ephemeral_retire_surplus(struct run *run);
/* Gives files to the run's unnamed samplers up to entry `through`, and to all but the newest few. */
bool ephemeral_save(struct run *run, int64_t through, struct error *err);
/* For a run that is leaving the workers: drops its samplers that have no file. False if one of them is in use. */
bool ephemeral_release_unsaved(struct run *run);
/* Fails the samples that wait for a replay of the run. */
void ephemeral_fail_unrestorable(struct run *run, const struct error *cause);
