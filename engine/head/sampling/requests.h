/* Accepts sample requests (engine_sample), and passes them to their sampler or straight to the decode scheduler.
 * Samples are not journalled: after a restart, the client sends them again. */
#pragma once

#include "engine/head/state.h"

/* Frees a sample, which then no longer counts for its sampler or its tenant. Call with the engine's lock held. */
void pending_sample_destroy(struct pending_sample *pending);

/* Returns the sample in the list that has this future, or NULL. */
struct pending_sample *pending_sample_find(const struct pending_sample_list *list, const char *future);
