/* The state of a GPU device, and the functions that the module's C and CUDA files call in each other. */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/memory.h"
#include "kernels/cuda/planning.h"
#include "kernels/cuda/weights.h"

/* A sum of squares is cut into at most this many partial sums. The number is fixed, so that every GPU adds in the same
 * order. */
#define MAX_PARTIAL_SUMS 4096

struct cuda {
    cudaStream_t stream;
    void (*fatal)(const char *message);
    char name[128], hardware[320];
    struct blas *blas;

    /* Uploads pass through a pinned staging buffer, so that the host need not wait. The host fills one half while the
     * stream copies from the other. A half's event fires when all copies from that half are done. */
    char *staging;
    size_t staging_used;
    int staging_half;
    cudaEvent_t staging_copied[2];

    double *partial_sums; /* [MAX_PARTIAL_SUMS], in device memory */
};

static inline struct cuda *cuda_of(const struct device *device)
{
    return (struct cuda *)device->state;
}

/* Calls `cuda->fatal`, which does not return, unless the status is cudaSuccess. */
void cuda_check(const struct cuda *cuda, cudaError_t status, const char *call);
#define CHECK(cuda, call) cuda_check(cuda, call, #call)

/* A hook that only the test runtimes in tests/cuda define. It tells them how many bytes the next kernel declares. */
__attribute__((weak)) void cuda_observe_launch(size_t bytes);

/* Creates the cuBLASLt handle and its workspace, or returns NULL and sets `err`. `blas_destroy` accepts NULL. */
struct blas *blas_create(struct device *device, struct error *err);
void blas_destroy(struct device *device, struct blas *blas);

/* Writes cuBLASLt's version, the number of prepared shapes in each tier (linear/algorithms.h), and a hash of the
 * choices that decide the bits of their results. */
void blas_describe(const struct cuda *cuda, char *text, size_t size);

/* Each of these functions fills in one of the device's tables of operations. */
void cuda_install_linear(struct device *device);
void cuda_install_attention(struct device *device);
void cuda_install_indexer(struct device *device);
void cuda_install_latent(struct device *device);
void cuda_install_recurrence(struct device *device);
void cuda_install_rows(struct device *device);
void cuda_install_streams(struct device *device);
void cuda_install_ngrams(struct device *device);
void cuda_install_vision(struct device *device);
void cuda_install_logits(struct device *device);
void cuda_install_dimuon(struct device *device);

#ifdef __cplusplus
}
#endif
