/* Computes c = scale * a b' as dot products of a's rows with b's rows. The LoRA shrink uses this instead of matmul.h:
 * its b has few rows and changes at every optimizer step, so packing it would not pay.
 *
 * Each element of c is summed in LANES partial sums, of which number i takes the terms k = i, i + LANES and so on. They
 * are then added in order. This order does not depend on the number of rows. */
#pragma once

#include "kernels/cpu/ops/ops.h"

struct dot_products {
    size_t rows, columns, depth;
    const float *a, *b; /* [rows][a_stride] and [columns][b_stride] */
    size_t a_stride, b_stride;
    float scale;
    float *c;
    size_t c_stride;
};

void dot_products_run(struct cpu *cpu, const struct dot_products *op) PER_TARGET(dot_products_run);
