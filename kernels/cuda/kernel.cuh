/* What the kernels share. They are C with a few templates and lambdas.
 *
 * No kernel uses atomics, and every sum has one order that follows the shape of a row alone. */
#pragma once

#include "kernels/cuda/state.h"

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <mma.h>

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

/* Without a least number of blocks, the compiler spills registers to fit in one more. */
#define THREADS_IN_BLOCK(threads) __launch_bounds__(threads, 1)

namespace wmma = nvcuda::wmma;
typedef __nv_bfloat16 bf16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int FRAGMENT = 16; /* every side of a tensor core's product */

typedef wmma::fragment<wmma::accumulator, FRAGMENT, FRAGMENT, FRAGMENT, float> sum_fragment;
template <class Layout>
using left_fragment = wmma::fragment<wmma::matrix_a, FRAGMENT, FRAGMENT, FRAGMENT, bf16, Layout>;
template <class Layout>
using right_fragment = wmma::fragment<wmma::matrix_b, FRAGMENT, FRAGMENT, FRAGMENT, bf16, Layout>;

/* A kernel's shared memory is one structure, whose size its launch gives. */
extern __shared__ __align__(128) char shared_memory[];

template <class Shared> INLINE Shared &shared()
{
    return *reinterpret_cast<Shared *>(shared_memory);
}

template <class... Parameters, class... Arguments>
void launch(struct device *device, void (*kernel)(Parameters...), size_t blocks, int threads, size_t shared_size,
            Arguments... arguments)
{
    const struct cuda *cuda = cuda_of(device);
    if (blocks == 0)
        return;
    if (shared_size > 48 * KIB)
        CHECK(cuda, cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)shared_size));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)MIN(blocks, (size_t)UINT32_MAX)); /* too many are refused, never wrapped round */
    config.blockDim = dim3((unsigned)threads);
    config.dynamicSmemBytes = shared_size;
    config.stream = cuda->stream;
    CHECK(cuda, cudaLaunchKernelEx(&config, kernel, arguments...));
}

constexpr int LOOP_THREADS = 128;

/* `TEAM` consecutive threads take each item. */
template <int TEAM, class Body> __global__ void THREADS_IN_BLOCK(LOOP_THREADS) loop(size_t count, Body body)
{
    size_t step = (size_t)gridDim.x * (LOOP_THREADS / TEAM);
    for (size_t item = ((size_t)blockIdx.x * LOOP_THREADS + threadIdx.x) / TEAM; item < count; item += step) {
        if constexpr (TEAM == 1)
            body(item);
        else
            body(item, (int)threadIdx.x % TEAM);
    }
}

/* Calls body(item), or for a team body(item, lane). */
template <int TEAM = 1, class Body> void for_each(struct device *device, size_t count, Body body)
{
    size_t blocks = MIN(CEIL_DIV(count * TEAM, LOOP_THREADS), (size_t)cuda_of(device)->processors * 16);
    launch(device, loop<TEAM, Body>, blocks, LOOP_THREADS, 0, count, body);
}

template <class Item> const Item *describe(struct device *device, const Item *host, int count)
{
    return (const Item *)cuda_describe(device, host, (size_t)count * sizeof *host);
}

/* Over each `TEAM` consecutive lanes, all of which get the result. The whole warp must take part. */
template <int TEAM = WARP, class Value> INLINE Value team_sum(Value value)
{
    UNROLLED
    for (int distance = TEAM / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int TEAM = WARP, class Value> INLINE Value team_max(Value value)
{
    UNROLLED
    for (int distance = TEAM / 2; distance > 0; distance /= 2) {
        Value other = __shfl_xor_sync(ALL_LANES, value, distance);
        value = other > value ? other : value;
    }
    return value;
}

INLINE float warp_dot(const float *a, const float *b, int count, int lane)
{
    float sum = 0;
    for (int i = lane; i < count; i += WARP)
        sum = fmaf(a[i], b[i], sum);
    return team_sum(sum);
}

INLINE float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

INLINE float silu_slope(float x)
{
    float open = sigmoid(x);
    return open + x * open * (1 - open);
}

/* Higher for a higher value, and of equal values for the earlier column. No two columns tie, not even with NaNs. */
typedef unsigned long long merit;

INLINE merit merit_of(const float *x, int column)
{
    unsigned bits = __float_as_uint(x[column] + 0);
    return (merit)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (unsigned)(INT32_MAX - column);
}

INLINE int column_of(merit value)
{
    return INT32_MAX - (int)(value & INT32_MAX);
}
