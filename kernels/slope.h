/* A loss's derivative by one logprob p, as a rule that a device can apply without asking the host:
 *
 *     constant + linear (p - reference) + weight ratio,     ratio = exp(p - reference)
 *
 * Outside [low, high] the ratio counts as the nearer bound if it clamps, and otherwise as zero. */
#pragma once

#include "kernels/dtype.h"

#include <math.h>

struct slope {
    float constant, linear, weight, reference, low, high;
    bool clamps;
};

static inline ON_DEVICE float slope_at(const struct slope *slope, float logprob)
{
    float gap = logprob - slope->reference, ratio = expf(gap);
    if (ratio < slope->low || ratio > slope->high)
        ratio = slope->clamps ? fminf(fmaxf(ratio, slope->low), slope->high) : 0;
    return slope->constant + slope->linear * gap + (slope->weight != 0 ? slope->weight * ratio : 0);
}
