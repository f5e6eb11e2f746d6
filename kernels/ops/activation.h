/* The activation of an MLP or an expert, which lies between its up and down projections. */
#pragma once

#include "kernels/tensor.h"

#include <math.h>

enum activation_kind {
    ACTIVATION_SWIGLU,         /* silu(gate) * up */
    ACTIVATION_GEGLU,          /* gelu(gate) * up, with GELU's tanh approximation */
    ACTIVATION_CLAMPED_SWIGLU, /* gpt-oss's: see struct glu */
    ACTIVATION_SQUARED_RELU,   /* max(up, 0)^2; it has no gate */

    /* These two have no gate either, and no backward pass. Their projection has one part and no routing, and does not
     * accumulate. Its y is activations, and may be the same tensor as `hidden`. */
    ACTIVATION_GELU,      /* up (1 + erf(up / sqrt(2))) / 2 */
    ACTIVATION_GELU_TANH, /* its tanh approximation */
};

struct activation_function {
    enum activation_kind kind;
    float alpha, limit; /* only for the clamped SwiGLU */
};

static inline HOST_DEVICE bool activation_is_gated(struct activation_function function)
{
    return function.kind < ACTIVATION_SQUARED_RELU;
}

static inline bool activation_is_gelu(struct activation_function function)
{
    return function.kind == ACTIVATION_GELU || function.kind == ACTIVATION_GELU_TANH;
}

/* Every gated activation is a gated linear unit (GLU) of the form
 *
 *     g sigmoid(alpha g + beta g^3) (u + up_offset),  where g = min(gate, limit) and u = clamp(up, -limit, limit)
 *
 * GELU fits because (1 + tanh(x)) / 2 = sigmoid(2 x). As in PyTorch, an input exactly at the limit has a gradient. */
struct glu {
    float alpha, beta, limit, up_offset;
};

static inline struct glu activation_glu(struct activation_function function)
{
    const float gelu_alpha = 1.5957691216F; /* 2 sqrt(2 / pi) */
    const struct glu by_kind[] = {
        {1, 0, INFINITY, 0},
        {gelu_alpha, 0.044715F * gelu_alpha, INFINITY, 0},
        {function.alpha, 0, function.limit, 1},
        {0, 0, 0, 0},
        {0, 0, 0, 0},
        {gelu_alpha, 0.044715F * gelu_alpha, INFINITY, 0},
    };
    return by_kind[function.kind];
}

/* Computes hidden = function(gate, up) * scale. Each row has one scale, which is how an expert's output gets its
 * routing weight. The input, "gate_up", has the gate's columns, if there is a gate, and then the up projection's. It is
 * first rounded to the activation type. */
struct activation {
    struct activation_function function;
    struct tensor hidden; /* activations */
    struct tensor scales; /* fp32 [rows][1]; all ones if omitted */
    bool sigmoid;         /* a row's scale is the sigmoid of its entry in `scales` */
    const int *used_rows; /* if not NULL, rows from *used_rows on are undefined, and may be skipped */
};
