/* Requests for samples, on their way to a replica. */
#pragma once

#include "engine/head/state.h"

/* With the engine's lock held. The order stops using its sampler. */
void pending_sample_destroy(struct pending_sample *pending);
