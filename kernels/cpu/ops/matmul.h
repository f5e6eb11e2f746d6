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
struct matmul_a {
    const float *data;
    size_t row_stride, k_stride;
};

/* Element (k, column) is data[column / LANES * panel_stride + k * step + column % LANES]. */
struct matmul_b {
    const void *data;
    enum dtype dtype;
    size_t panel_stride, k_stride;
    bool padded;     /* its last panel may be read whole */
    bool transposed; /* k and column change places in the formula */
};

enum matmul_mode {
    MATMUL_SET,
    MATMUL_CONTINUE, /* the chain starts from c */
    MATMUL_ADD,      /* it starts from zero and is added to c, maybe in parts: not for results that must be invariant */
};

/* A further product for some of the rows, with which their chains go on. Its b is not transposed. */
struct matmul_addend {
    size_t first_row, rows, depth;
    struct matmul_a a; /* from the first of those rows */
    struct matmul_b b;
};

struct matmul {
    size_t rows, columns, depth;
    struct matmul_a a;
    struct matmul_b b;
    float *c;
    size_t c_stride;
    enum matmul_mode mode;
    const struct matmul_addend *addends; /* in order of rows; they are added while c is still in the cache */
    size_t addend_count;
};

static inline struct matmul_a matmul_a_rows(const float *data, size_t stride)
{
    return (struct matmul_a){data, stride, 1};
}

static inline struct matmul_a matmul_a_transposed(const float *data, size_t stride)
{
    return (struct matmul_a){data, 1, stride};
}

static inline struct matmul_b matmul_b_rows(const float *data, size_t stride)
{
    return (struct matmul_b){.data = data, .dtype = DTYPE_F32, .panel_stride = LANES, .k_stride = stride};
}

static inline struct matmul_b matmul_b_panels(const void *data, enum dtype dtype, size_t depth)
{
    return (struct matmul_b){
        .data = data, .dtype = dtype, .panel_stride = depth * LANES, .k_stride = LANES, .padded = true};
}

static inline struct matmul_b matmul_b_transposed(struct matmul_b b)
{
    b.transposed = true;
    return b;
}

/* On the calling thread, reading b where it lies. Its last panel must be readable whole, it is not transposed, and
 * there are no addends. */
void matmul_serial(const struct matmul *matmul) PER_TARGET(matmul_serial);

/* On all threads. */
void matmul_parallel(struct cpu *cpu, const struct matmul *matmul) PER_TARGET(matmul_parallel);
