/* A loss gradient rule: the derivative of the loss with respect to one token's logprob p, as a formula in p.
 *
 * The host fills in the coefficients before the forward pass, when p is not yet known, and the device evaluates the
 * formula once it has p. The backward pass can thus start without waiting for the logprobs to reach the host.
 *
 *     dloss/dp = constant + linear * (p - reference) + weight * ratio,     where ratio = exp(p - reference)
 *
 * A ratio outside [clip_low, clip_high] is replaced by the nearer bound if `clamps` is set (as in CISPO), and by zero
 * if not (as in PPO). For example, with q the logprob under the sampling policy:
 *
 *     cross entropy,        loss = -p:                       {.constant = -1}
 *     importance sampling,  loss = -advantage * exp(p - q):  {.weight = -advantage, .reference = q,
 *                                                             .clip_high = INFINITY}
 *
 * model/train/loss.c makes the rule for each loss. */
#pragma once

#include "kernels/dtype.h"

#include <math.h>

struct loss_gradient {
    float constant, linear, weight, reference, clip_low, clip_high;
    bool clamps;
};

static inline HOST_DEVICE float loss_gradient_at(const struct loss_gradient *rule, float logprob)
{
    float log_ratio = logprob - rule->reference, ratio = expf(log_ratio);
    if (ratio < rule->clip_low || ratio > rule->clip_high)
        ratio = rule->clamps ? fminf(fmaxf(ratio, rule->clip_low), rule->clip_high) : 0;
    return rule->constant + rule->linear * log_ratio + (rule->weight != 0 ? rule->weight * ratio : 0);
}
