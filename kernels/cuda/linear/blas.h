/* GEMMs with dense frozen weights, through cuBLASLt: out = in W' in the forward pass, and out = in W in the backward
 * pass. */
#pragma once

#include "kernels/cuda/linear/workspace.h"
#include "kernels/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Chooses the algorithms for a shape, unless they have been chosen already. Fails only for lack of memory. A quantized
 * weight's shape has algorithms of its own, which multiply by the widened weight. */
bool blas_prepare(struct device *device, struct matrix weight, bool backward, enum dtype result, struct error *err);

/* Returns the buffer into which a quantized weight is widened for blas_multiply, or NULL if cuBLAS does not serve its
 * shape. All shapes share the buffer. */
void *blas_scratch(struct device *device, struct matrix weight, bool backward, enum dtype result);

/* Runs the GEMM. Returns false, and does nothing, if cuBLAS does not serve this shape or these tensors' alignment,
 * which never depends on the number of rows. */
bool blas_multiply(struct device *device, struct matrix weight, bool backward, struct tensor in, struct tensor out);

/* The probe's test operands. Their products cancel, so that the result is only rounding error, which reveals the order
 * of the sum. Row r of `in` equals row r % PROBE_PATTERNS. */
#define PROBE_PATTERNS 7

void probe_fill_in(struct device *device, struct tensor in);
void probe_fill_weight(struct device *device, struct tensor weight, bool backward);

/* Multiplies by a plain weight with our own grouped GEMM. */
void probe_multiply(struct device *device, struct matrix weight, bool backward, struct tensor in, struct tensor out);

/* Sets `*differs` unless every row r of `out` has the same bits as row r % PROBE_PATTERNS of `expected`. Then
 * overwrites `out` with NaNs. */
void probe_compare(struct device *device, struct tensor out, struct tensor expected, int *differs);

#ifdef __cplusplus
}
#endif
