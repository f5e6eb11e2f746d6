/* Helpers for the kernels that work on rows of the residual stream. In most of them a block takes one row, and each of
 * its threads half a vector at a time. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* Calls body(row, column, elements remaining in the row) for every vector of a matrix. */
template <class Body>
static void for_each_vector(struct device *device, size_t rows, size_t width, size_t bytes, Body body)
{
    size_t vectors_per_row = CEIL_DIV(width, VEC);
    for_each(device, rows * vectors_per_row, bytes, [=] __device__(size_t item) {
        size_t column = item % vectors_per_row * VEC;
        body(item / vectors_per_row, column, (int)MIN(width - column, (size_t)VEC));
    });
}

constexpr int ROW_THREADS = 512; /* the maximum; a narrow row gets only as many warps as it can use */
constexpr int MAX_ROW_SUMS = 8;

struct warp_sums {
    float per_warp[ROW_THREADS / WARP][MAX_ROW_SUMS];
};

static inline launch_config one_block_per_row(size_t rows, int width)
{
    return {rows, MIN(ROUND_UP(CEIL_DIV(width, HALF_VEC), WARP), ROW_THREADS), sizeof(warp_sums)};
}

/* Calls body(column, elements remaining in the row) for each of this thread's half vectors. */
template <class Body> INLINE void for_own_columns(int width, Body body)
{
    for (int i = threadIdx.x * HALF_VEC; i < width; i += blockDim.x * HALF_VEC)
        body(i, width - i);
}

/* Replaces each value with its sum over the block. No barrier follows the reads of shared memory, so a kernel's second
 * call must use other slots there, by a FIRST that is at least the first call's COUNT. */
template <int FIRST = 0, int COUNT> INLINE void block_reduce_sums(float (&values)[COUNT])
{
    static_assert(FIRST + COUNT <= MAX_ROW_SUMS);
    warp_sums &sums = shared<warp_sums>();
    UNROLLED
    for (int i = 0; i < COUNT; i++) {
        float sum = warp_reduce_sum(values[i]);
        if (threadIdx.x % WARP == 0)
            sums.per_warp[threadIdx.x / WARP][FIRST + i] = sum;
        values[i] = 0;
    }
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            values[i] += sums.per_warp[warp][FIRST + i];
    }
}

/* Returns `sum` plus the products of two half vectors. */
INLINE float add_products(const float *a, const float *b, float sum)
{
    UNROLLED
    for (int k = 0; k < HALF_VEC; k++)
        sum = fmaf(a[k], b[k], sum);
    return sum;
}

/* Returns a row of a tensor of `Element`s, or NULL if the tensor is omitted. */
template <class Element> INLINE Element *optional_row(struct tensor tensor, size_t row)
{
    return tensor.data ? (Element *)tensor.data + row * tensor.stride : NULL;
}

/* The functions below are the parts of RMSNorm. Their pointers are to one row. */

/* Stores sum = x + gate * branch, and returns this thread's part of the sum of its squares. A NULL x counts as zeros.
 * Without a branch, nothing is stored. */
template <class Element>
INLINE float add_branch(const Element *x, const bf16 *branch, float gate, int width, float *sum)
{
    float square_sum = 0;
    for_own_columns(width, [&](int i, int remaining) {
        MAIN_LOOP
        float total[HALF_VEC], added[HALF_VEC];
        load_half_vector(total, x ? x + i : NULL, x ? remaining : 0);
        if (branch) {
            load_half_vector(added, branch + i, remaining);
            UNROLLED
            for (int k = 0; k < HALF_VEC; k++)
                total[k] = fmaf(gate, added[k], total[k]);
            store_half_vector(sum + i, remaining, total);
        }
        square_sum = add_products(total, total, square_sum);
    });
    return square_sum;
}

INLINE float inverse_rms(float square_sum, int width, float epsilon)
{
    return 1 / sqrtf(square_sum / (float)width + epsilon);
}

/* Stores y = weight * x / rms(x), given add_branch's result. x may be the sum that add_branch has just stored, because
 * each thread reads only the elements that it wrote. */
template <class Element>
INLINE void store_normed(const Element *x, float square_sum, const float *weight, float epsilon, int width, bf16 *y)
{
    float sums[] = {square_sum};
    block_reduce_sums(sums);
    float scale = inverse_rms(sums[0], width, epsilon);
    for_own_columns(width, [&](int i, int remaining) {
        float values[HALF_VEC], weights[HALF_VEC];
        load_half_vector(values, x + i, remaining);
        load_half_vector(weights, weight + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            values[k] = values[k] * scale * weights[k];
        store_half_vector(y + i, remaining, values);
    });
}

/* Adds the gradient of x to dx, and stores the total in `copy` too. Either may be NULL. load_dy(out, column, elements
 * remaining) gives half a vector of the gradient of y. With g = weight * dy and s = 1 / rms(x), the gradient of x is
 * s g - x s^3 mean(g x). */
template <class Element, class Load>
INLINE void norm_row_backward(const Element *row, const float *weight, float epsilon, int width, float *dx, bf16 *copy,
                              Load load_dy)
{
    float x[HALF_VEC], g[HALF_VEC], other[HALF_VEC], sums[2] = {};
    auto load = [&](int i, int remaining) {
        load_half_vector(x, row + i, remaining);
        load_dy(g, i, remaining);
        load_half_vector(other, weight + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            g[k] *= other[k];
    };
    for_own_columns(width, [&](int i, int remaining) {
        MAIN_LOOP
        load(i, remaining);
        sums[0] = add_products(x, x, sums[0]);
        sums[1] = add_products(g, x, sums[1]);
    });
    block_reduce_sums(sums);
    float s = inverse_rms(sums[0], width, epsilon), x_factor = -s * s * s * sums[1] / (float)width;
    for_own_columns(width, [&](int i, int remaining) {
        load(i, remaining);
        load_half_vector(other, dx ? dx + i : NULL, dx ? remaining : 0);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            other[k] += fmaf(x[k], x_factor, s * g[k]);
        if (dx)
            store_half_vector(dx + i, remaining, other);
        if (copy)
            store_half_vector(copy + i, remaining, other);
    });
}
