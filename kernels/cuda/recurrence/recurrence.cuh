/* What the kernels of Gated DeltaNet share. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* Each fills in its part of the table, for cuda_install_recurrence. */
void convolution_install(struct recurrence_ops *ops);
void gated_norm_install(struct recurrence_ops *ops);
void delta_backward_install(struct recurrence_ops *ops);

/* This many lanes take one head of one row, a chunk of items each. */
constexpr int HEAD_TEAM = LARGEST_STATE / CHUNK;

INLINE void widen_bits(float *x, uint4 bits)
{
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        x[i] = i % 2 ? high_half(pairs[i / 2]) : low_half(pairs[i / 2]);
}

/* The mean of x y over a head, which all the lanes of its team get. */
INLINE float head_mean(const float (&x)[CHUNK], const float (&y)[CHUNK], int size)
{
    float sum = 0;
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        sum = fmaf(x[i], y[i], sum);
    return __fdividef(team_sum<HEAD_TEAM>(sum), (float)size);
}

/* Replaces g, the gradient of s x for s = 1 / rms(x), with that of x, which is s g - x s^3 mean(g x). */
INLINE void head_norm_backward(const float (&x)[CHUNK], int size, float s, float (&g)[CHUNK])
{
    float pull = -s * s * s * head_mean(g, x, size);
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        g[i] = fmaf(x[i], pull, s * g[i]);
}
