/* A view of a matrix of activations in a device's memory. */
#pragma once

#include "kernels/dtype.h"

/* Row-major. One without data stands for an argument that is left out. */
struct tensor {
    void *data;
    enum dtype dtype; /* fp32 or bf16 */
    int rows, width;
    size_t stride; /* items from one row to the next */
};

/* The rows of a whole tensor start on multiples of this many items, which lets a GPU move 16 bytes at a time. A view of
 * some columns may start anywhere. What lies between the rows is undefined, and may be NaN. */
#define ROW_ALIGNMENT 8

static inline ON_DEVICE size_t tensor_stride(int width)
{
    return ((size_t)width + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
}

/* `count` floats as one row of a tensor. */
static inline struct tensor tensor_of_floats(float *data, int count)
{
    struct tensor tensor = {data, DTYPE_F32, 1, count, (size_t)count};
    return tensor;
}

static inline struct tensor tensor_rows(struct tensor tensor, int first, int count)
{
    tensor.data = tensor.data ? (char *)tensor.data + (size_t)first * tensor.stride * dtype_size(tensor.dtype) : NULL;
    tensor.rows = count;
    return tensor;
}

static inline struct tensor tensor_columns(struct tensor tensor, int first, int count)
{
    tensor.data = tensor.data ? (char *)tensor.data + (size_t)first * dtype_size(tensor.dtype) : NULL;
    tensor.width = count;
    return tensor;
}

/* Of its items alone: what a kernel moves when it reads or writes it once. */
static inline size_t tensor_bytes(struct tensor tensor)
{
    return tensor.data ? (size_t)tensor.rows * (size_t)tensor.width * dtype_size(tensor.dtype) : 0;
}

/* Of its rows with the gaps after them: what a whole tensor occupies. */
static inline size_t tensor_extent(struct tensor tensor)
{
    return (size_t)tensor.rows * tensor.stride * dtype_size(tensor.dtype);
}

/* A row of an fp32 tensor. */
static inline ON_DEVICE float *tensor_floats(struct tensor tensor, size_t row)
{
    return (float *)tensor.data + row * tensor.stride;
}
