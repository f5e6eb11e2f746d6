/* The definitions that the kernels of recurrent layers share: convolution.c, scan.c and gated_norm.c. */
#pragma once

#include "kernels/cpu/ops/ops.h"

/* recurrence_install calls these to fill in the operations of convolution.c and gated_norm.c. */
void convolution_install(struct recurrence_ops *ops) PER_TARGET(convolution_install);
void gated_norm_install(struct recurrence_ops *ops) PER_TARGET(gated_norm_install);

INLINE float head_inverse_rms(const float *x, size_t size, float epsilon)
{
    return 1 / sqrtf(row_dot(x, x, size) / (float)size + epsilon);
}

/* The backward pass of y = s x, where s = 1 / rms(x). It replaces g, the gradient of y, with the gradient of x, which
 * is s g - x s^3 mean(g x). */
INLINE void head_norm_backward(const float *x, size_t size, float s, float *g)
{
    vec x_factor = vec_splat(-s * s * s * row_dot(g, x, size) / (float)size);
    for (size_t i = 0, left = size; i < size; i += LANES, left -= LANES) {
        vec scaled = vec_mul(vec_load_partial(g + i, left), vec_splat(s));
        vec_store_partial(g + i, left, vec_fma(vec_load_partial(x + i, left), x_factor, scaled));
    }
}
