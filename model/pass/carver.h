/* Hands out consecutive parts of a block of memory. Without a block, it only adds up their sizes. */
#pragma once

#include "base/memory.h"
#include "kernels/tensor.h"

struct carver {
    char *base;
    size_t used;
};

static inline void *carve(struct carver *carver, size_t count, size_t size)
{
    size_t start = carver->used;
    carver->used += ROUND_UP(count * size, 256);
    return carver->base ? carver->base + start : NULL;
}

static inline struct tensor carve_tensor(struct carver *carver, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = {NULL, dtype, rows, width, tensor_stride(width)};
    tensor.data = carve(carver, tensor_extent(tensor), 1);
    return tensor;
}

/* Lays out lists in host memory that will be uploaded, as one block, to `device`. */
struct list_writer {
    struct carver host;
    char *device;
};

struct list {
    void *host; /* where to write the items, or NULL while sizes are being added up */
    void *device;
};

static inline struct list list_add(struct list_writer *writer, size_t count, size_t size)
{
    char *host = carve(&writer->host, count, size);
    return (struct list){host, host ? writer->device + (host - writer->host.base) : NULL};
}
