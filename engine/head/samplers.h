/* Samplers: fixed weights to sample from.
 *
 * The workers hold those that are in use or were used lately. The others come back on demand, from their file or, for
 * an unnamed one that has none yet, by replaying its run. */
#pragma once

#include "engine/head/state.h"

struct sampler *samplers_add(struct engine *engine, const struct sampler_record *record, struct error *err);

/* Makes an unnamed sampler of the run's present weights. In a replay, it does so only if that is still needed. */
bool samplers_publish(struct run *run, const struct sampler_record *record, bool replays, struct error *err);

/* A client never says that it is done with a sampler. So a run keeps only so many unnamed ones: those used last. */
void samplers_collect(struct run *run);

/* Gives files to the run's unnamed samplers up to entry `through`, and to all but the newest few. */
bool samplers_save(struct run *run, int64_t through, struct error *err);

/* Takes samplers off the workers that have a file and are surplus, or whose session is away. */
void samplers_evict(struct engine *engine);

/* For a run that is leaving the workers: drops its samplers that have no file. False if one of them is in use. */
bool samplers_release_unsaved(struct run *run);

/* Fails the samples that wait for a replay of the run. */
void samplers_fail_unrestorable(struct run *run, const struct error *cause);

void samplers_destroy_orders(struct engine *engine);

/* One that the tenant can sample from. */
struct sampler *samplers_find(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err);

/* With the engine's lock held. Takes over the order unless it fails, and has the sampler brought back if need be. */
bool samplers_place_order(struct sampler *sampler, struct order *order, struct error *err);
