/* Gated residual streams ("hyper-connections"). The model has several residual streams, which lie side by side in one
 * fp32 tensor. A sublayer reads a gated mean of them, and adds its output to each of them through a gate. */
#pragma once

#include "kernels/tensor.h"

#define MAX_STREAMS 8

struct device;

/* The residual stream as a sum that is yet to be computed, since a norm can do that in the same kernel. A `stream`
 * without data counts as zero, and so does a `branch`. Of `count` streams, stream c is to become
 *
 *     stream[c] + 2 sigmoid(gates[c] / count) * branch */
struct residual {
    struct tensor stream; /* fp32 */
    struct tensor branch; /* activations, as wide as one stream */
    struct tensor gates;  /* fp32 [rows][count]; if omitted, the branch is added as it is */
};

/* How a sublayer gets its input from the streams. The caller computes the two projections.
 *
 *     normed[c]  = weight[c] * x[c] / rms(x[c])                    `norm`
 *     down       = a projection of normed
 *     bottleneck = silu(down / count)                              `activate`
 *     up         = a projection of bottleneck
 *     y          = the mean over c of sigmoid(up[c]) * normed[c]   `mix` */
struct stream_read {
    int count;            /* of streams */
    struct tensor x;      /* fp32 */
    const int32_t *index; /* row i of the other tensors comes from row index[i] of x; NULL means row i */
    const float *weight;
    float epsilon;
    struct tensor normed, up; /* activations, as wide as x */
    struct tensor down;       /* fp32 */
    struct tensor bottleneck; /* activations, as wide as `down` */
    struct tensor y;          /* activations, as wide as one stream */
};

/* All gradients are activations, except those of the streams, which are fp32. */
struct stream_ops {
    /* If `input` has a branch, it first sets op->x to that sum. Then there is no index, op->x may alias input->stream,
     * and op->normed may be omitted. */
    void (*norm)(struct device *device, const struct residual *input, const struct stream_read *op);
    void (*activate)(struct device *device, const struct stream_read *op);
    void (*mix)(struct device *device, const struct stream_read *op);

    /* Replaces op->normed with the gradient of `up`. */
    void (*mix_backward)(struct device *device, const struct stream_read *op, struct tensor dy);

    /* op->bottleneck must hold its own gradient. */
    void (*activate_backward)(struct device *device, const struct stream_read *op, struct tensor ddown);

    /* Adds the gradient of x to `dx`. op->normed must hold the part of its own gradient that comes from projections,
     * and may be overwritten. The part that comes through `mix` is computed from `dy`. The entries of op->index must be
     * distinct. */
    void (*norm_backward)(struct device *device, const struct stream_read *op, struct tensor dy, struct tensor dx);

    /* Given the gradient of a sum that has gates, sets those of its branch and its gates. */
    void (*sum_backward)(struct device *device, const struct residual *sum, struct tensor dsum, struct tensor dbranch,
                         struct tensor dgates);
};
