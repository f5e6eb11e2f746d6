/* The products with dense frozen weights, through cuBLASLt: out = in W', or going backward, out = in W. */
#pragma once

#include "kernels/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The parts of a group as one matrix. */
static inline struct matrix blas_matrix_of(const struct linear *op)
{
    struct matrix all = op->parts[0].weight;
    for (int i = 1; i < op->part_count; i++)
        all.outputs += op->parts[i].weight.outputs;
    return all;
}

/* Chooses the algorithms for a shape, unless that has been done. It fails only for lack of memory. */
bool blas_prepare(struct device *device, struct matrix weight, bool backward, enum dtype result, struct error *err);

/* Returns false, and does nothing, if cuBLAS does not serve this shape or these tensors' alignment. That never depends
 * on the number of rows. */
bool blas_multiply(struct device *device, struct matrix weight, bool backward, struct tensor in, struct tensor out);

/* For the probe. Its products cancel, so that what is left of them is the error of rounding, which shows the order of
 * the sum. Row r of `in` is the same as row r % PROBE_PATTERNS. */
#define PROBE_PATTERNS 7

void probe_fill_in(struct device *device, struct tensor in);
void probe_fill_weight(struct device *device, struct tensor weight, bool backward);

/* Sets `differs` unless every row of `out` has the bits of its pattern's row in `expected`. It leaves NaNs in `out`. */
void probe_compare(struct device *device, struct tensor out, struct tensor expected, int *differs);

#ifdef __cplusplus
}
#endif
