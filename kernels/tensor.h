/* A tensor is a view of a row-major matrix in device memory. It does not own its data. */
#pragma once

#include "kernels/dtype.h"

/* An optional argument is "omitted" by passing a tensor whose `data` is NULL. */
struct tensor {
    void *data;
    enum dtype dtype; /* fp32 or bf16 */
    int rows, width;
    size_t stride; /* elements from one row to the next */
};

/* The rows of a whole tensor start at multiples of this many elements, which lets a GPU move 16 bytes at a time. A view
 * of some of its columns may start anywhere. The padding between rows is undefined, and may be NaN. */
#define ROW_ALIGNMENT 8

/* Returns the stride of a whole tensor of this width. */
static inline HOST_DEVICE size_t tensor_stride(int width)
{
    return ((size_t)width + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
}

/* Returns a view of `count` floats as a tensor of one row. */
static inline struct tensor tensor_of_floats(float *data, int count)
{
    struct tensor tensor = {data, DTYPE_F32, 1, count, (size_t)count};
    return tensor;
}

/* Returns a view of rows [first, first + count). A view of an omitted tensor is omitted too. `first` may be negative if
 * the tensor is itself a view with rows before it. */
static inline struct tensor tensor_rows(struct tensor tensor, int first, int count)
{
    ptrdiff_t row_bytes = (ptrdiff_t)(tensor.stride * dtype_size(tensor.dtype));
    tensor.data = tensor.data ? (char *)tensor.data + first * row_bytes : NULL;
    tensor.rows = count;
    return tensor;
}

/* Returns a view of columns [first, first + count). A view of an omitted tensor is omitted too. */
static inline struct tensor tensor_columns(struct tensor tensor, int first, int count)
{
    tensor.data = tensor.data ? (char *)tensor.data + (size_t)first * dtype_size(tensor.dtype) : NULL;
    tensor.width = count;
    return tensor;
}

/* Returns the size of the elements without padding, which is what a kernel moves to read or write the tensor once. */
static inline size_t tensor_bytes(struct tensor tensor)
{
    return tensor.data ? (size_t)tensor.rows * (size_t)tensor.width * dtype_size(tensor.dtype) : 0;
}

/* Returns the bytes that a whole tensor occupies, including the padding after each row. */
static inline size_t tensor_extent(struct tensor tensor)
{
    return (size_t)tensor.rows * tensor.stride * dtype_size(tensor.dtype);
}

/* Returns the address of one row of an fp32 tensor. */
static inline HOST_DEVICE float *tensor_floats(struct tensor tensor, size_t row)
{
    return (float *)tensor.data + row * tensor.stride;
}
