/* The parts of a matmul that read quantized weights (kernels/cpu/weights.h).
 *
 * Each weight is widened and scaled before it enters a chain of multiply-adds, so a product has the bits that it would
 * have with the widened weights stored as fp32, however many rows it has. */
#pragma once

#include "kernels/cpu/ops/matmul.h"

/* A part of a quantized matrix. */
struct quantized_block {
    size_t first_panel, panels, first_input, inputs;
};

/* Writes each panel's part as fp32 [inputs][LANES]. Those are `panel_floats` apart in `to`. */
void quantized_widen(const struct matrix *weight, struct quantized_block block, float *to, size_t panel_floats)
    PER_TARGET(quantized_widen);

/* Multiplies few rows on the calling thread. The matmul's b is its quantized matrix from `first_panel` on, and its mode
 * must be MATMUL_SET. The addends are left out. */
void quantized_multiply(const struct matmul *matmul, size_t first_panel) PER_TARGET(quantized_multiply);
