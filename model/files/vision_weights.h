/* The vision model's part of a load plan. */
#pragma once

#include "model/files/load_plan.h"

/* Adds the vision model's tensors to the plan, without sizes and offsets. They point at an array that has
 * vision_weights_count elements. The order and the random weights are part of the vision model's fingerprint. */
bool vision_weights_list(struct load_plan *plan, struct weight *weights, struct error *err);

/* Does the same for a plan that is only to be hashed or checked, and needs only its `files` and `config`. */
bool vision_weights_list_alone(struct load_plan *plan, struct error *err);

size_t vision_weights_count(const struct model_config *config);

/* Returns the bytes that the weights take if none is quantized, as is usual. */
size_t vision_weights_estimate(const struct model_config *config);
