/* Hands out consecutive parts of a block of memory. Without a block, it only adds up their sizes. */
#pragma once

#include "base/memory.h"
#include "kernels/tensor.h"

struct bump_allocator {
    char *base;
    size_t used;
};

static inline void *bump_alloc(struct bump_allocator *allocator, size_t count, size_t size)
{
    size_t start = allocator->used;
    allocator->used += ROUND_UP(count * size, 256);
    return allocator->base ? allocator->base + start : NULL;
}

/* Returns a tensor with the shape and stride that bump_alloc_tensor would give, and no data. */
static inline struct tensor bump_tensor_shape(enum dtype dtype, int rows, int width)
{
    return (struct tensor){NULL, dtype, rows, width, tensor_stride(width)};
}

static inline struct tensor bump_alloc_tensor(struct bump_allocator *allocator, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = bump_tensor_shape(dtype, rows, width);
    tensor.data = bump_alloc(allocator, tensor_extent(tensor), 1);
    return tensor;
}

/* Lays out lists in host memory that will be uploaded, as one block, to `device`. */
struct list_writer {
    struct bump_allocator host;
    char *device;
};

struct list {
    void *host; /* where to write the items, or NULL while sizes are being added up */
    void *device;
};

static inline struct list list_add(struct list_writer *writer, size_t count, size_t size)
{
    char *host = bump_alloc(&writer->host, count, size);
    return (struct list){host, host ? writer->device + (host - writer->host.base) : NULL};
}
