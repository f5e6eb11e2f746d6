/* Operations that treat each row of the residual stream, or each element of a flat array, independently: the embedding,
 * the RMS norm, copies, sums across ranks and the optimizer. */
#pragma once

#include "kernels/ops/linear.h"

/* A residual addition fused with an RMS norm. For each row, sum = x + branch and y = weight * sum / rms(sum). x is the
 * residual stream, and `branch` is the output of the block before, such as attention or an MLP. */
struct norm {
    struct tensor x;      /* fp32, or without a branch also activations; counts as zeros if omitted */
    struct tensor branch; /* activations; omitted, along with `sum`, to normalize x itself */
    struct tensor sum;    /* fp32; may alias x */
    struct tensor y;      /* activations; omitted if only the sum is wanted */
    const int32_t *index; /* only without a branch: row i of y comes from row index[i] of x; NULL means row i */
    const float *weight;
    float epsilon;
};

/* One AdamW step on `count` parameters. The gradient is multiplied by `gradient_scale` before use, and is zeroed
 * afterwards. Below, t is the number of the step, from 1. */
struct adamw {
    float *weights, *gradient, *first_moment, *second_moment;
    size_t count;
    float gradient_scale, beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon;
    float decay;                /* 1 - learning rate * weight decay */
    float step_size;            /* learning rate / (1 - beta1^t) */
    float sqrt_bias_correction; /* sqrt(1 - beta2^t) */
};

/* The operands of an elementwise sum across ranks: `count` arrays ("terms") of `length` elements each. Term i is at
 * first + i * stride. The exception is this rank's term, number `own`, which is in `sum` instead. */
struct terms {
    enum dtype dtype;
    size_t length;
    const void *first;
    size_t stride; /* elements from one term to the next */
    int count, own;
    void *sum; /* holds term `own` on entry, and the sum on return */
};

struct row_ops {
    /* Sets row i of `out` (activations) to row tokens[i] - first of the table, times `scale`. The table may be a
     * shard of the vocabulary that starts at token `first`; a token outside it gets zeros. */
    void (*embed)(struct device *device, const struct matrix *table, const int32_t *tokens, int first, float scale,
                  struct tensor out);

    void (*norm)(struct device *device, const struct norm *op);

    /* The backward pass of an op that has no branch. It adds the gradient of x to the fp32 `dx`, and copies the updated
     * rows of `dx` to `dbranch` as activations. If activations are fp32, `dbranch` must be `dx` itself. It may
     * overwrite `dy`. The entries of op->index must be distinct.
     *
     * If `dx` is omitted, it only sets `dbranch` to the gradient of x, and changes `dy` only if `dbranch` aliases it.
     */
    void (*norm_backward)(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                          struct tensor dbranch);

    /* Copies between two tensors of the same shape. They have the same type, or `from` is fp32 and `to` activations. */
    void (*copy)(struct device *device, struct tensor to, struct tensor from);

    /* Rounds floats to the activation type. NULL on a device whose activations are fp32. */
    void (*round)(struct device *device, void *to, const float *from, size_t count);

    /* Adds the terms in fp32, from first to last, and rounds once at the end. NULL on a device that uses host
     * memory. */
    void (*add_terms)(struct device *device, const struct terms *terms);

    /* Waits for the device, and returns the sum of the squares of x. */
    double (*sum_of_squares)(struct device *device, const float *x, size_t count);
    void (*adamw)(struct device *device, const struct adamw *op);
};
