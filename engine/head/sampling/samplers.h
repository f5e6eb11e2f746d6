/* The engine's table of samplers, which are fixed weights to sample from.
 *
 * The workers hold the samplers that are in use or were used lately. Any other is loaded when a sample needs it:
 * from its file or, if it is ephemeral and has none yet, by replaying its run. */
#pragma once

#include "engine/head/state.h"

struct sampler *samplers_add(struct engine *engine, const struct sampler_record *record, struct error *err);

/* Frees the samples that still wait for a sampler. This is for shutting down. */
void samplers_drop_waiting(struct engine *engine);

/* Returns the sampler, or fails unless it is the tenant's, its session is open and a group has its base weights. */
struct sampler *samplers_find(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err);

/* Call the functions below with the engine's lock held. */

/* Gives the sample the weights that the sampler stands for at this moment, and keeps those from being freed. */
bool samplers_attach(struct sampler *sampler, struct pending_sample *pending, struct error *err);

/* Gives the sample to the decode scheduler, or keeps it until its sampler is loaded and starts that loading. */
void samplers_submit(struct pending_sample *pending);

/* Notes that the sampler is loaded, and gives the samples that waited for it to the decode scheduler. */
void samplers_set_loaded(struct sampler *sampler, uint64_t adapter, size_t size);

/* Fails the samples that wait for a sampler which cannot be loaded. With a NULL cause, they are dropped unanswered. */
void samplers_fail_waiting(struct sampler *sampler, const struct error *cause);
