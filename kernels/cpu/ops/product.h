/* The matrix product, c = a b.
 *
 * Every element of c is one chain of multiply-adds in order of depth. Tiles, blocks and threads only decide where the
 * chain is paused, so the number of rows, and any way of cutting them, never changes a bit.
 *
 * With a transposed b, which is how gradients are summed over a whole vocabulary, one chain would lose the many small
 * terms. There the chain starts afresh at points that depend on the depth alone, and the parts are added in order. */
#pragma once

#include "kernels/cpu/ops/ops.h"

/* Element (row, k) is data[row * row_stride + k * step]. */
struct left {
    const float *data;
    size_t row_stride, step;
};

/* Element (k, column) is data[column / LANES * panel_stride + k * step + column % LANES]. */
struct right {
    const void *data;
    enum dtype dtype;
    size_t panel_stride, step;
    bool padded;     /* its last panel may be read whole */
    bool transposed; /* k and column change places in the formula */
};

enum product_mode {
    PRODUCT_SET,
    PRODUCT_CONTINUE, /* the chain starts from c */
    PRODUCT_ADD, /* it starts from zero and is added to c, maybe in parts: not for results that must be invariant */
};

/* A further product for some of the rows, with which their chains go on. Its b is not transposed. */
struct addend {
    size_t first_row, rows, depth;
    struct left a; /* from the first of those rows */
    struct right b;
};

struct product {
    size_t rows, columns, depth;
    struct left a;
    struct right b;
    float *c;
    size_t c_stride;
    enum product_mode mode;
    const struct addend *addends; /* in order of rows; they are added while c is still in the cache */
    size_t addend_count;
};

static inline struct left left_rows(const float *data, size_t stride)
{
    return (struct left){data, stride, 1};
}

static inline struct left left_transposed(const float *data, size_t stride)
{
    return (struct left){data, 1, stride};
}

static inline struct right right_rows(const float *data, size_t stride)
{
    return (struct right){.data = data, .dtype = DTYPE_F32, .panel_stride = LANES, .step = stride};
}

static inline struct right right_panels(const void *data, enum dtype dtype, size_t depth)
{
    return (struct right){.data = data, .dtype = dtype, .panel_stride = depth * LANES, .step = LANES, .padded = true};
}

static inline struct right right_transposed(struct right b)
{
    b.transposed = true;
    return b;
}

/* On the calling thread, reading b where it lies. Its last panel must be readable whole, it is not transposed, and
 * there are no addends. */
void product_in_place(const struct product *product) PER_TARGET(product_in_place);

/* On all threads. */
void product_run(struct cpu *cpu, const struct product *product) PER_TARGET(product_run);
