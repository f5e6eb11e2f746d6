/* What the kernels share. They are C with a few templates and lambdas.
 *
 * No kernel uses atomics, and every forward sum has one order that follows the shape of a row alone. The compiler is
 * told not to fuse multiplications with additions, since it might do so in one kernel and not in its twin: fmaf says
 * where. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/state.h"

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

/* Without a least number of blocks, the compiler spills registers to fit in one more. */
#define THREADS_IN_BLOCK(threads) __launch_bounds__(threads, 1)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634F;

/* A kernel's shared memory is one structure, whose size its launch gives: 99 KiB at most, which every GPU has. */
extern __shared__ __align__(128) char shared_memory[];

template <class Shared> INLINE Shared &shared()
{
    return *reinterpret_cast<Shared *>(shared_memory);
}

/* One-dimensional, and of whole warps. */
struct grid {
    size_t blocks;
    int threads;
    size_t shared_size;
};

/* `bytes` is what the kernel must read and write in global memory, each byte once; short lists may be left out. */
template <class... Parameters, class... Arguments>
void launch(struct device *device, void (*kernel)(Parameters...), grid shape, size_t bytes, Arguments... arguments)
{
    const struct cuda *cuda = cuda_of(device);
    if (shape.blocks == 0)
        return;
    if (shape.shared_size > 48 * KIB)
        CHECK(cuda, cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)shape.shared_size));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)MIN(shape.blocks, (size_t)UINT32_MAX)); /* too many are refused, never wrapped */
    config.blockDim = dim3((unsigned)shape.threads);
    config.dynamicSmemBytes = shape.shared_size;
    config.stream = cuda->stream;
    if (cuda_observe_launch)
        cuda_observe_launch(bytes);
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

/* Calls body(item), or for a team body(item, lane). `bytes` is as for `launch`. */
template <int TEAM = 1, class Body> void for_each(struct device *device, size_t count, size_t bytes, Body body)
{
    size_t blocks = MIN(CEIL_DIV(count * TEAM, LOOP_THREADS), (size_t)device->threads * 64);
    launch(device, loop<TEAM, Body>, {blocks, LOOP_THREADS}, bytes, count, body);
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

/* The bits of a bf16 number. */
typedef uint16_t bf16;

INLINE bf16 *bf16_row(struct tensor tensor, size_t row)
{
    return (bf16 *)tensor.data + row * tensor.stride;
}

INLINE float low_half(unsigned pair)
{
    return __uint_as_float(pair << 16);
}

INLINE float high_half(unsigned pair)
{
    return __uint_as_float(pair & 0xffff0000);
}

/* What x is once it has been stored as bf16. */
INLINE float rounded(float x)
{
    return low_half(pack_bf16(x, 0));
}

/* Kernels move rows in chunks of this many items: 16 bytes of bf16, or twice that of fp32. The functions below take the
 * number of items that are `left` in the row, which may be more, fewer or none. Items past the end are read as zeros
 * and not written. A chunk that is cut short or not aligned, which real models hardly have, goes item by item, in a
 * loop that takes few registers. */
constexpr int CHUNK = 8;

INLINE bool is_aligned(const void *address, size_t bytes = 16)
{
    return (uintptr_t)address % bytes == 0;
}

INLINE uint4 load_bits(const bf16 *from, int left)
{
    if (left >= CHUNK && is_aligned(from))
        return *(const uint4 *)from;
    uint4 bits = {};
    ROLLED
    for (int i = MIN(left, CHUNK) - 1; i >= 0; i--)
        bits = {bits.x << 16 | from[i], bits.y << 16 | bits.x >> 16, bits.z << 16 | bits.y >> 16,
                bits.w << 16 | bits.z >> 16};
    return bits;
}

INLINE void store_bits(bf16 *to, int left, uint4 bits)
{
    if (left >= CHUNK && is_aligned(to)) {
        *(uint4 *)to = bits;
        return;
    }
    ROLLED
    for (int i = 0; i < MIN(left, CHUNK); i++) {
        to[i] = (bf16)bits.x;
        bits = {bits.x >> 16 | bits.y << 16, bits.y >> 16 | bits.z << 16, bits.z >> 16 | bits.w << 16, bits.w >> 16};
    }
}

INLINE void load_chunk(float (&x)[CHUNK], const bf16 *from, int left)
{
    uint4 bits = load_bits(from, left);
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        x[i] = i % 2 ? high_half(pairs[i / 2]) : low_half(pairs[i / 2]);
}

INLINE void store_chunk(bf16 *to, int left, const float (&x)[CHUNK])
{
    store_bits(to, left, {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])});
}

/* Kernels that mostly move fp32 take half a chunk at a time, so that a warp's 16-byte accesses lie end to end. */
constexpr int HALF_CHUNK = CHUNK / 2;

INLINE void load_half_chunk(float *x, const float *from, int left)
{
    if (left >= HALF_CHUNK && is_aligned(from)) {
        float4 four = *(const float4 *)from;
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_CHUNK; i++)
        x[i] = i < left ? from[i] : 0;
}

INLINE void store_half_chunk(float *to, int left, const float *x)
{
    if (left >= HALF_CHUNK && is_aligned(to)) {
        *(float4 *)to = {x[0], x[1], x[2], x[3]};
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_CHUNK; i++)
        if (i < left)
            to[i] = x[i];
}

INLINE void load_half_chunk(float *x, const bf16 *from, int left)
{
    uint2 bits;
    if (left >= HALF_CHUNK && is_aligned(from, sizeof bits)) {
        bits = *(const uint2 *)from;
    } else {
        uint4 some = load_bits(from, MIN(left, HALF_CHUNK));
        bits = {some.x, some.y};
    }
    x[0] = low_half(bits.x), x[1] = high_half(bits.x), x[2] = low_half(bits.y), x[3] = high_half(bits.y);
}

INLINE void store_half_chunk(bf16 *to, int left, const float *x)
{
    const uint2 bits = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
    if (left >= HALF_CHUNK && is_aligned(to, sizeof bits))
        *(uint2 *)to = bits;
    else
        store_bits(to, MIN(left, HALF_CHUNK), {bits.x, bits.y, 0, 0});
}

INLINE void load_chunk(float (&x)[CHUNK], const float *from, int left)
{
    load_half_chunk(x, from, left);
    load_half_chunk(x + HALF_CHUNK, from + HALF_CHUNK, left - HALF_CHUNK);
}

INLINE void store_chunk(float *to, int left, const float (&x)[CHUNK])
{
    store_half_chunk(to, left, x);
    store_half_chunk(to + HALF_CHUNK, left - HALF_CHUNK, x + HALF_CHUNK);
}

/* A chunk into 16 aligned bytes of shared memory. It is there after cp_async_commit, cp_async_wait and a barrier. Even
 * with nothing left, `from` must point into global memory. */
INLINE void copy_chunk_async(bf16 *to, const bf16 *from, int left)
{
    if (is_aligned(from))
        cp_async(to, from, MAX(MIN(left, CHUNK), 0) * (int)sizeof(bf16));
    else
        *(uint4 *)to = load_bits(from, left);
}

INLINE float sigmoid(float x)
{
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

INLINE float silu_derivative(float x)
{
    float open = sigmoid(x);
    return fmaf(x * open, 1 - open, open);
}

/* Higher for a higher value, and of equal values for the earlier column. No two columns tie, not even with NaNs. */
typedef unsigned long long sort_key;

INLINE sort_key sort_key_of(float value, int column)
{
    unsigned bits = __float_as_uint(value + 0);
    return (sort_key)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (unsigned)(INT32_MAX - column);
}

INLINE int column_of(sort_key key)
{
    return INT32_MAX - (int)(key & INT32_MAX);
}
