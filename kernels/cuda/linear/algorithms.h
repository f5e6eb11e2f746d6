/* What blas.c, which calls cuBLASLt, shares with probe.c, which decides what it may call. */
#pragma once

#include "kernels/cuda/linear/blas.h"

#include <cublasLt.h>

#define BUCKETS 16 /* bucket b serves more than 2^(b - 1) rows, and 2^b at most */
#define MOST_CANDIDATES 8

enum tier {
    TIER_ADMITTED, /* some buckets have algorithms of their own, with the bits of the reference */
    TIER_PINNED,   /* the reference serves every bucket */
    TIER_OWN,      /* cuBLAS is not used */
    TIER_COUNT,
};

struct blas_shape {
    int outputs, inputs;
    bool backward;
    enum dtype result;

    enum tier tier;
    int most_rows; /* in one call; the last bucket ends there */
    cublasLtMatmulAlgo_t reference, algorithms[BUCKETS];
    struct blas_shape *next;
};

/* Lists the algorithms that cuBLAS proposes for so many rows and that keep each sum in one piece, the best first. */
int blas_candidates(const struct cuda *cuda, const struct blas_shape *shape, int rows,
                    cublasLtMatmulAlgo_t out[MOST_CANDIDATES]);

/* One call. If cuBLAS refuses it, nothing is computed. */
cublasStatus_t blas_try(const struct cuda *cuda, const struct blas_shape *shape, const cublasLtMatmulAlgo_t *algorithm,
                        const void *weight, struct tensor in, struct tensor out);

/* Fills in the shape's choices. `weight` is used if it is too large for the probe to make one of its own. */
bool probe_shape(struct device *device, struct blas_shape *shape, const void *weight, struct error *err);

/* The shape's operands for so many rows, without data. */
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
