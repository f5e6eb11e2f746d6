/* The samplers that a run publishes without a name. Until one has a file, only a replay of the run can bring it back.
 */
#pragma once

#include "engine/head/state.h"

/* Makes an unnamed sampler of the run's present weights. In a replay, it does so only if that is still needed. */
bool unnamed_publish(struct run *run, const struct sampler_record *record, bool replays, struct error *err);
/* A client never says that it is done with a sampler. So a run keeps only so many unnamed ones: those used last. */
void unnamed_collect(struct run *run);
/* Gives files to the run's unnamed samplers up to entry `through`, and to all but the newest few. */
bool unnamed_save(struct run *run, int64_t through, struct error *err);
/* For a run that is leaving the workers: drops its samplers that have no file. False if one of them is in use. */
bool unnamed_release_unsaved(struct run *run);
/* Fails the samples that wait for a replay of the run. */
void unnamed_fail_unrestorable(struct run *run, const struct error *cause);
