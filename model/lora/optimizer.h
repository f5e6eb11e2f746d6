/* AdamW as PyTorch defines it, with clipping by the global norm. */
#pragma once

#include "collectives/tensors.h"
#include "model/lora/adapter.h"

struct adam_settings {
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    double clip_norm; /* 0 for no clipping */
};

extern const struct adam_settings adam_defaults;

/* Checks that each setting is in range. An error names the setting as the API does. */
bool adam_check(const struct adam_settings *settings, struct error *err);

/* Sums the gradient over `workers`, takes step number `step` (from 1), and clears the gradient. Returns the gradient's
 * norm before clipping. If the norm is not finite, the gradient is discarded and nothing else changes. Collective. */
double optimizer_step(struct adapter *adapter, const struct adam_settings *settings, int64_t step,
                      struct communicator *workers);

void optimizer_discard_gradient(struct adapter *adapter);

/* Collective. Sums the gradient over `workers`, leaves the sum on the worker that `is_destination`, and clears the
 * gradient on the others. */
void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *workers, bool is_destination);
