/* AdamW as PyTorch defines it, with clipping by the global norm.
 *
 * `peers` are the ranks that have this one's place in each replica, and so hold the same slices. The functions that
 * take them are collective over all ranks of those replicas. */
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

/* Sums the gradient, takes the step, and clears the gradient. If the gradient is not finite or the step would overflow,
 * the gradient is discarded and nothing else changes. All ranks get the same outcome. */
struct step_outcome optimizer_step(struct adapter *adapter, const struct optimizer_step *step,
                                   struct communicator *peers);

/* Succeeds if the step was taken. Otherwise the error says why not. */
bool step_outcome_check(const struct step_outcome *outcome, struct error *err);

void optimizer_discard_gradient(struct adapter *adapter);

/* Sums the gradient, and leaves each parameter's sum with its owner in the replica that `is_destination`. The gradient
 * is cleared everywhere else. */
void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *peers, bool is_destination);
