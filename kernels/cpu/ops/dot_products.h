/* c = scale a b', for a b of few rows that changes with every step, so that laying it out would not pay.
 *
 * Every element of c is LANES chains of multiply-adds, which are then added in order, however many rows there are. */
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
