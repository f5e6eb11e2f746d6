/* Samplers: fixed weights to sample from.
 *
 * The workers hold those that are in use or were used lately. The others come back on demand, from their file or, for
 * an unnamed one that has none yet, by replaying its run. */
#pragma once

#include "engine/head/state.h"

struct sampler *samplers_add(struct engine *engine, const struct sampler_record *record, struct error *err);

void samplers_drop_waiting(struct engine *engine);

/* One that the tenant can sample from. */
struct sampler *samplers_find(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err);

/* The rest are called with the engine's lock held. */

/* Takes over the order unless it fails, and has the sampler brought back if need be. */
bool samplers_submit(struct sampler *sampler, struct pending_sample *pending, struct error *err);
/* The workers now hold it, so the orders that waited for that go to work. */
void samplers_set_loaded(struct sampler *sampler, uint64_t adapter, size_t size);
/* They never will. Without a cause, the orders are dropped unanswered. */
void samplers_fail_waiting(struct sampler *sampler, const struct error *cause);
