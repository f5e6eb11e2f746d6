/* What the GPU's operations share. */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/memory.h"
#include "kernels/device.h"

#define PADDING 16     /* both sides of a packed matrix are multiples of this */
#define ROW_TILE 128   /* rows that cuBLAS is given at a time, however many there are */
#define ENTRY_SIZE 128 /* bytes of description that an entry of a demand may take */
#define MOST_SLICES 16 /* of the depth of a product with few columns */
#define LARGEST_HEAD 256
#define LARGEST_STATE 128

struct area {
    char *memory;
    size_t size;
};

struct cuda {
    cudaStream_t stream;
    void (*fatal)(const char *message);
    int processors;
    char name[128];
    struct blas *blas;

    /* Uploads pass through pinned memory, so that the host need not wait. It fills one half while the other drains. */
    char *staging;
    size_t staged;
    int half;
    cudaEvent_t drained[2];

    void *notes;              /* on the host, for drawing up a description */
    struct area descriptions; /* a ring, of which no operation needs more than half */
    size_t described;
    struct area operands; /* of cuBLAS */
    struct area slices;
};

static inline struct cuda *cuda_of(struct device *device)
{
    return (struct cuda *)device->state;
}

void cuda_check(const struct cuda *cuda, cudaError_t status, const char *call);
#define CHECK(cuda, call) cuda_check(cuda, call, #call)

/* Device memory that lasts for the current operation. */
void *cuda_borrow(struct device *device, size_t size);

/* The same, with a copy of a list of the host's. */
const void *cuda_describe(struct device *device, const void *host, size_t size);

struct blas *blas_create(struct device *device, struct error *err);
void blas_destroy(struct device *device, struct blas *blas);

/* out = in W', or in W going backward, for tiles of ROW_TILE rows as wide as the padded matrix. `in` is bf16. */
void blas_multiply(struct cuda *cuda, const struct matrix *weight, bool backward, const void *in, int tiles,
                   float *out);

/* Each file fills in its operations. */
void cuda_install_linear(struct device *device);
void cuda_install_attention(struct device *device);
void cuda_install_recurrence(struct device *device);
void cuda_install_routing(struct device *device);
void cuda_install_rowwise(struct device *device);
void cuda_install_softmax(struct device *device);

#ifdef __cplusplus
}
#endif
