/* Matrix multiplication: c = a b, where a is [rows][depth] and b is [depth][columns].
 *
 * The order of summation is fixed, which a BLAS library does not promise and batch invariance needs. Each element of c
 * is one "chain" of multiply-adds, sum = a[row][k] * b[k][column] + sum, for k = 0, 1, 2 and so on. Tiles, blocks and
 * threads decide only where a chain is stored to memory and later resumed, so neither the number of rows nor the way
 * they are divided changes a bit of the result.
 *
 * The exception is a transposed b, which backward passes use. There the depth can be a whole vocabulary, and one long
 * fp32 chain would lose the many small terms. So the chain restarts from zero at points that depend only on the depth,
 * and the partial sums are added in order. */
#pragma once

#include "kernels/cpu/ops/ops.h"

/* The operand a. Element (row, k) is data[row * row_stride + k * k_stride]. */
struct matmul_a {
    const float *data;
    size_t row_stride, k_stride;
};

/* The operand b, as "panels" of LANES columns. Element (k, column) is
 *     data[column / LANES * panel_stride + k * k_stride + column % LANES]
 * which can describe both a row-major matrix and packed weights. */
struct matmul_b {
    const void *data;
    enum dtype dtype;
    size_t panel_stride, k_stride;
    bool padded;     /* all LANES columns of the last panel may be read */
    bool transposed; /* k and column swap roles in the formula above */

    /* If not NULL, b is this matrix, whose outputs are the columns, and only `padded` and `transposed` apply. */
    const struct matrix *quantized;
};

enum matmul_mode {
    MATMUL_SET,      /* c = a b */
    MATMUL_CONTINUE, /* c += a b, with each chain starting from c's value */
    MATMUL_ADD,      /* c += a b, with chains from zero added to c, perhaps in parts; not batch invariant */
};

/* An extra term a b for some rows of c, which is how the LoRA expand is fused into a projection. The chains of those
 * rows continue through the addend's depth. Its b must be fp32 and not transposed. */
struct matmul_addend {
    size_t first_row, rows, depth;
    struct matmul_a a; /* row 0 of this operand belongs to row `first_row` of c */
    struct matmul_b b;
};

struct matmul {
    size_t rows, columns, depth;
    struct matmul_a a;
    struct matmul_b b;
    float *c;
    size_t c_stride;
    enum matmul_mode mode;
    const struct matmul_addend *addends; /* in row order; applied while c is still in the cache */
    size_t addend_count;
    bool has_zero_rows; /* many rows of a, which must be row-major, may be zero, so it pays to look for them */
};

/* Describes a row-major [rows][depth] matrix. */
static inline struct matmul_a matmul_a_rows(const float *data, size_t stride)
{
    return (struct matmul_a){data, stride, 1};
}

/* Describes the transpose of a row-major [depth][rows] matrix. */
static inline struct matmul_a matmul_a_transposed(const float *data, size_t stride)
{
    return (struct matmul_a){data, 1, stride};
}

/* Describes a row-major [depth][columns] matrix. */
static inline struct matmul_b matmul_b_rows(const float *data, size_t stride)
{
    return (struct matmul_b){.data = data, .dtype = DTYPE_F32, .panel_stride = LANES, .k_stride = stride};
}

/* Describes a packed matrix, [columns / LANES][depth][LANES]. */
static inline struct matmul_b matmul_b_panels(const void *data, enum dtype dtype, size_t depth)
{
    return (struct matmul_b){
        .data = data, .dtype = dtype, .panel_stride = depth * LANES, .k_stride = LANES, .padded = true};
}

/* Describes packed weights, whose outputs are the columns. The matrix must outlive the result. With a quantized one, a
 * must be row-major, and the mode MATMUL_SET unless b is transposed. */
static inline struct matmul_b matmul_b_weights(const struct matrix *weight)
{
    struct matmul_b b = matmul_b_panels(weight->data, weight->dtype, (size_t)weight->inputs);
    b.quantized = weight->quantization.format == FORMAT_PLAIN ? NULL : weight;
    return b;
}

static inline struct matmul_b matmul_b_transposed(struct matmul_b b)
{
    b.transposed = true;
    return b;
}

/* Multiplies on the calling thread, without packing b. The last panel of b must be readable in full, b must not be
 * transposed or quantized, and there must be no addends. */
void matmul_serial(const struct matmul *matmul) PER_TARGET(matmul_serial);

/* Multiplies on the calling thread, which is number `thread` of the pool, and packs b. There must be no addends. */
void matmul_in_task(const struct cpu *cpu, const struct matmul *matmul, int thread) PER_TARGET(matmul_in_task);

/* Multiplies on all of the device's threads. It must not be called from a task of the thread pool. */
void matmul_parallel(struct cpu *cpu, const struct matmul *matmul) PER_TARGET(matmul_parallel);
