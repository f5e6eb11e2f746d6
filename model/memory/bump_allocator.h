/* A bump allocator hands out consecutive ranges of one block of memory, and frees nothing.
 *
 * With a NULL base it only adds up the sizes, and every allocation is NULL. So the same code runs twice: once to
 * measure the block that is needed, and once to place things in it. */
#pragma once

#include "base/memory.h"
#include "kernels/tensor.h"

#define BUMP_ALIGNMENT 256 /* bytes */

struct bump_allocator {
    char *base;
    size_t used;
};

/* Allocates `count` elements of `size` bytes, at a multiple of BUMP_ALIGNMENT from the base. The memory is not cleared.
 */
static inline void *bump_alloc(struct bump_allocator *allocator, size_t count, size_t size)
{
    size_t start = allocator->used;
    allocator->used += ROUND_UP(count * size, BUMP_ALIGNMENT);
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

/* Allocates lists in a block of host memory that will be uploaded to the address `device` in one copy. */
struct list_writer {
    struct bump_allocator host;
    char *device;
};

/* The two addresses of one list. Both are NULL while sizes are only being added up. */
struct list {
    void *host;   /* where the caller writes the elements */
    void *device; /* where they are after the upload */
};

static inline struct list list_add(struct list_writer *writer, size_t count, size_t size)
{
    char *host = bump_alloc(&writer->host, count, size);
    return (struct list){host, host ? writer->device + (host - writer->host.base) : NULL};
}
