/* A loss's derivative by one logprob p, as a rule that a device can apply without asking the host:
 *
 *     constant + linear (p - reference) + weight ratio,     ratio = exp(p - reference)
 *
 * Outside [low, high] the ratio counts as the nearer bound if it clamps, and otherwise as zero. */
#pragma once

#include "kernels/dtype.h"

#include <math.h>

struct loss_gradient {
    float constant, linear, weight, reference, clip_low, clip_high;
    bool clamps;
};

static inline ON_DEVICE float loss_gradient_at(const struct loss_gradient *loss_gradient, float logprob)
{
    float gap = logprob - loss_gradient->reference, ratio = expf(gap);
    if (ratio < loss_gradient->clip_low || ratio > loss_gradient->clip_high)
        ratio = loss_gradient->clamps ? fminf(fmaxf(ratio, loss_gradient->clip_low), loss_gradient->clip_high) : 0;
    return loss_gradient->constant + loss_gradient->linear * gap +
           (loss_gradient->weight != 0 ? loss_gradient->weight * ratio : 0);
}
