/* Operations on the residual stream and on flat arrays, in which every row or item is on its own. */
#pragma once

#include "kernels/ops/linear.h"

/* sum = x + branch, and y = weight * sum / rms(sum), row by row. */
struct norm {
    struct tensor x;      /* fp32; left out for zeros */
    struct tensor branch; /* activations; left out, with `sum`, if x is to be normalized as it is */
    struct tensor sum;    /* fp32; it may be x */
    struct tensor y;      /* activations; left out if only the sum is wanted */
    const int32_t *index; /* without a branch: row i of y is from row index[i] of x; NULL for row i */
    const float *weight;
    float epsilon;
};

/* One AdamW step in which the gradient counts as multiplied by `gradient_scale`. It leaves the gradient zero. */
struct adamw {
    float *weights, *gradient, *first_moment, *second_moment;
    size_t count;
    float gradient_scale, beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon;
    float decay;           /* 1 - learning rate * weight decay */
    float step_size;       /* learning rate / (1 - beta1^t) */
    float root_correction; /* sqrt(1 - beta2^t) */
};

/* Arrays of one type and length that are to be added up. Term `own` lies apart from the others, which have room for it.
 */
struct terms {
    enum dtype dtype;
    size_t length;
    const void *first;
    size_t stride; /* items from one term to the next */
    int count, own;
    void *sum; /* holds term `own`, and gets the sum */
};

struct row_ops {
    /* out[i] = row tokens[i] - first of the table, or zeros if it has no such row. `out` is activations. */
    void (*embed)(struct device *device, const struct matrix *table, const int32_t *tokens, int first,
                  struct tensor out);

    void (*norm)(struct device *device, const struct norm *op);

    /* For an op without a branch. Adds the gradient of x to the fp32 `dx`, and stores those rows of it as activations
     * in `dbranch`. Where activations are fp32, `dbranch` is `dx` itself. It may overwrite dy. The op's indexes must be
     * distinct. */
    void (*norm_backward)(struct device *device, const struct norm *op, struct tensor dy, struct tensor dx,
                          struct tensor dbranch);

    /* Between tensors of one type and shape. */
    void (*copy)(struct device *device, struct tensor to, struct tensor from);

    /* Rounds floats to activations. NULL where those are fp32. */
    void (*round)(struct device *device, void *to, const float *from, size_t count);

    /* In fp32, from the first term to the last, rounded once at the end. NULL if the device's memory is the host's. */
    void (*add_terms)(struct device *device, const struct terms *terms);

    /* Waits for the device. */
    double (*sum_of_squares)(struct device *device, const float *x, size_t count);
    void (*adamw)(struct device *device, const struct adamw *op);
};
