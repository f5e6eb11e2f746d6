/* What the GPU's operations share. */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/memory.h"
#include "kernels/device.h"

#define LARGEST_HEAD 256
#define LARGEST_STATE 128
#define SUM_PARTS 4096 /* into which a sum of squares is cut, whichever GPU shares them out */

/* A packed matrix is bf16, row-major, with rows this many items apart and zeros between them. */
static inline ON_DEVICE size_t packed_stride(int inputs)
{
    return tensor_stride(inputs);
}

struct cuda {
    cudaStream_t stream;
    void (*fatal)(const char *message);
    char name[128], hardware[320];
    struct blas *blas;

    /* Uploads pass through pinned memory, so that the host need not wait. It fills one half while the other drains. */
    char *staging;
    size_t staged;
    int half;
    cudaEvent_t drained[2];

    double *partial_sums; /* [SUM_PARTS], on the device */
};

static inline struct cuda *cuda_of(const struct device *device)
{
    return (struct cuda *)device->state;
}

void cuda_check(const struct cuda *cuda, cudaError_t status, const char *call);
#define CHECK(cuda, call) cuda_check(cuda, call, #call)

/* Only the runtimes of tests/cuda define this. It tells them how many bytes the next kernel says that it moves. */
__attribute__((weak)) void cuda_observe_launch(size_t bytes);

struct blas *blas_create(struct device *device, struct error *err);
void blas_destroy(struct device *device, struct blas *blas);

/* cuBLASLt's version, how the shapes that have been prepared are served, and a hash of what decides their bits. */
void blas_describe(const struct cuda *cuda, char *text, size_t size);

void cuda_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random);

/* Each fills in one of the device's tables. */
void cuda_install_linear(struct device *device);
void cuda_install_attention(struct device *device);
void cuda_install_recurrence(struct device *device);
void cuda_install_rows(struct device *device);
void cuda_install_logits(struct device *device);

#ifdef __cplusplus
}
#endif
