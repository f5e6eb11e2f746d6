/* What blas.c, which calls cuBLASLt, shares with probe.c, which decides which algorithms blas.c may use. */
#pragma once

#include "kernels/cuda/linear/blas.h"

#include <cublasLt.h>

#define BUCKETS 16 /* bucket b serves calls with more than 2^(b - 1) rows, and at most 2^b */
#define MAX_CANDIDATES 8

/* How a shape's GEMMs are run. The reference is the algorithm whose results all others must match: see probe.c. */
enum tier {
    TIER_ADMITTED, /* some buckets have their own algorithms, which match the reference bit for bit */
    TIER_PINNED,   /* the reference serves every bucket */
    TIER_OWN,      /* our own grouped GEMM runs instead of cuBLAS */
    TIER_COUNT,
};

/* One GEMM shape, and the algorithms that the probe chose for it. */
struct blas_shape {
    int outputs, inputs;
    bool backward;
    enum dtype result;
    bool quantized; /* cuBLAS must then also match our own grouped GEMM, which serves the smaller batches */

    enum tier tier;
    int max_rows; /* per call; the last bucket ends at this number */
    cublasLtMatmulAlgo_t reference, algorithms[BUCKETS];
    struct blas_shape *next;
};

/* Lists the algorithms without split-K that cuBLAS proposes for this number of rows, best first. Returns their
 * count. */
int blas_candidates(const struct cuda *cuda, const struct blas_shape *shape, int rows,
                    cublasLtMatmulAlgo_t out[MAX_CANDIDATES]);

/* Calls cublasLtMatmul once. If cuBLAS refuses the call, nothing is computed. */
cublasStatus_t blas_try(const struct cuda *cuda, const struct blas_shape *shape, const cublasLtMatmulAlgo_t *algorithm,
                        const void *weight, struct tensor in, struct tensor out);

/* Fills in the shape's tier and algorithms. `weight` is read only if it is too large for the probe to make a test
 * weight of that size. Fails only for lack of memory. */
bool probe_shape(struct device *device, struct blas_shape *shape, const void *weight, struct error *err);

/* These two functions return the shape's input and output for a number of rows, as tensors without data. */
static inline struct tensor blas_in_of(const struct blas_shape *shape, int rows)
{
    int width = shape->backward ? shape->outputs : shape->inputs;
    return (struct tensor){NULL, DTYPE_BF16, rows, width, tensor_stride(width)};
}

static inline struct tensor blas_out_of(const struct blas_shape *shape, int rows)
{
    int width = shape->backward ? shape->inputs : shape->outputs;
    return (struct tensor){NULL, shape->result, rows, width, tensor_stride(width)};
}
