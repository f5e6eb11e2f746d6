/* AdamW as PyTorch defines it, with clipping by the global norm. */
#pragma once

#include "collectives/tensors.h"
#include "model/lora/overflow.h"

struct adam_settings {
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    double clip_norm; /* 0 for no clipping */
};

extern const struct adam_settings adam_defaults;

/* Checks that each setting is in range. An error names the setting as the API does. */
bool adam_check(const struct adam_settings *settings, struct error *err);

struct optimizer_step {
    struct adam_settings settings;
    int64_t number; /* counts from 1, for Adam's bias correction */
    bool unchecked; /* take the step even if it overflows */
};

struct step_outcome {
    double gradient_norm; /* before clipping */
    enum overflow overflow;
};

/* Sums the gradient over `workers`, takes the step, and clears the gradient. If the gradient is not finite or the step
 * would overflow, the gradient is discarded and nothing else changes. Collective, and all get the same outcome. */
struct step_outcome optimizer_step(struct adapter *adapter, const struct optimizer_step *step,
                                   struct communicator *workers);

/* Succeeds if the step was taken. Otherwise the error says why not. */
bool step_outcome_check(const struct step_outcome *outcome, struct error *err);

void optimizer_discard_gradient(struct adapter *adapter);

/* Collective. Sums the gradient over `workers`, leaves the sum on the worker that `is_destination`, and clears the
 * gradient on the others. */
void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *workers, bool is_destination);
