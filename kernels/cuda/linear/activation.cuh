/* The arithmetic of `struct activation`, which the projections' epilogue and the backward pass share. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* The two factors of a GLU, and their derivatives with respect to gate and up. */
struct glu_factors {
    float gate, up, gate_derivative, up_derivative;
};

/* Here and in `relu`, comparisons take the place of fminf and fmaxf, which would hide a NaN. */
INLINE glu_factors glu_factors_of(const struct glu &glu, float gate, float up)
{
    const bool clamps_gate = gate > glu.limit, clamps_up = fabsf(up) > glu.limit;
    const float g = clamps_gate ? glu.limit : gate, beta_g = glu.beta * g;
    const float s = sigmoid(g * fmaf(beta_g, g, glu.alpha)), gated = g * s;
    return {gated, (clamps_up ? copysignf(glu.limit, up) : up) + glu.up_offset,
            clamps_gate ? 0 : fmaf(gated * fmaf(3 * beta_g, g, glu.alpha), 1 - s, s), clamps_up ? 0.0F : 1.0F};
}

INLINE float relu(float x)
{
    return x < 0 ? 0 : x;
}

INLINE float activation_scale(const struct activation &op, size_t row)
{
    float value = op.scales.data ? *tensor_floats(op.scales, row) : 1;
    return op.sigmoid ? sigmoid(value) : value;
}
