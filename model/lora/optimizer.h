/* What every optimizer's step has in common: summing the gradient, measuring it, and discarding it if the step cannot
 * be taken. The rules themselves are in the table of optimizer_kind.h.
 *
 * `peers` are the ranks that have this one's place in each replica, and so hold the same slices. The functions that
 * take them are collective over all ranks of those replicas. */
#pragma once

#include "collectives/tensors.h"
#include "model/lora/adapter.h"

struct step_outcome {
    double gradient_norm; /* before clipping */
    enum overflow overflow;
};

/* Sums the gradient, takes the step, and clears the gradient. If the gradient is not finite or the step would overflow,
 * the gradient is discarded and nothing else changes. All ranks get the same outcome. The settings must be those of the
 * adapter's optimizer. */
struct step_outcome optimizer_step(struct adapter *adapter, const struct optimizer_step *step,
                                   struct communicator *peers);

/* Succeeds if the step was taken. Otherwise the error says why not. */
bool step_outcome_check(const struct step_outcome *outcome, enum optimizer_id optimizer, struct error *err);

void optimizer_discard_gradient(struct adapter *adapter);

/* Sums the gradient, and leaves each parameter's sum with its owner in the replica that `is_destination`. The gradient
 * is cleared everywhere else. */
void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *peers, bool is_destination);
