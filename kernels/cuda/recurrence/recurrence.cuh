/* Helpers that the kernels of recurrent layers share. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* Each of these functions fills in its part of the table, for cuda_install_recurrence. */
void convolution_install(struct recurrence_ops *ops);
void gated_norm_install(struct recurrence_ops *ops);
void scan_backward_install(struct recurrence_ops *ops);

/* A subwarp of this many lanes takes one head of one row, with one vector per lane. */
constexpr int LANES_PER_HEAD = GPU_MAX_STATE_SIZE / VEC;

/* Converts a vector of bf16 to fp32. */
INLINE void unpack_vector(float *x, uint4 bits)
{
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    UNROLLED
    for (int i = 0; i < VEC; i++)
        x[i] = i % 2 ? high_to_float(pairs[i / 2]) : low_to_float(pairs[i / 2]);
}

/* Returns the mean of x * y over a head, to every lane of the head's subwarp. */
INLINE float head_mean(const float (&x)[VEC], const float (&y)[VEC], int size)
{
    float sum = 0;
    UNROLLED
    for (int i = 0; i < VEC; i++)
        sum = fmaf(x[i], y[i], sum);
    return __fdividef(warp_reduce_sum<LANES_PER_HEAD>(sum), (float)size);
}

/* RMSNorm's backward pass, for s = 1 / rms(x). Replaces g, the gradient of s x, with the gradient of x, which is s g -
 * x s^3 mean(g x). */
INLINE void head_norm_backward(const float (&x)[VEC], int size, float s, float (&g)[VEC])
{
    float x_factor = -s * s * s * head_mean(g, x, size);
    UNROLLED
    for (int i = 0; i < VEC; i++)
        g[i] = fmaf(x[i], x_factor, s * g[i]);
}
