/* Helpers for all kernels: launches, warp reductions, vectorized loads and stores, and activations. The kernels are C
 * with a few templates and lambdas.
 *
 * Results are deterministic and batch-invariant: no kernel uses atomics, and the order of every forward sum depends
 * only on the shape of a row. nvcc runs with -fmad=false, since it might otherwise fuse a multiply-add in one kernel
 * and not in another that must give the same bits. Every fused multiply-add is therefore an explicit fmaf.
 *
 * Some words recur in this folder. A subwarp is a power-of-two number of consecutive lanes that work together, up to a
 * whole warp. A vector is VEC consecutive elements of a row. In formulas, A' is the transpose of A. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/state.h"

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

/* Without an explicit minimum of one block per SM, the compiler spills registers to fit in one more block. */
#define LAUNCH_BOUNDS(threads) __launch_bounds__(threads, 1)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634F;

/* A kernel's shared memory is dynamic, and holds one structure, whose size is given at the launch. The limit is 99 KiB,
 * which every supported GPU has. */
extern __shared__ __align__(128) char shared_memory[];

template <class Shared> INLINE Shared &shared()
{
    return *reinterpret_cast<Shared *>(shared_memory);
}

/* Grids and blocks are one-dimensional, and `threads` is a multiple of the warp size. */
struct launch_config {
    size_t blocks;
    int threads;
    size_t shared_size;
};

/* Launches a kernel on the device's stream, or does nothing for an empty grid. `bytes` declares how much global memory
 * the kernel must read and write, counting each byte once; short index lists may be left out. Only scripts/gpu-trace
 * and the tests use that number. */
template <class... Parameters, class... Arguments>
void launch(struct device *device, void (*kernel)(Parameters...), launch_config shape, size_t bytes,
            Arguments... arguments)
{
    const struct cuda *cuda = cuda_of(device);
    if (shape.blocks == 0)
        return;
    if (shape.shared_size > 48 * KIB)
        CHECK(cuda, cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)shape.shared_size));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)MIN(shape.blocks, (size_t)UINT32_MAX)); /* too many must fail, not wrap */
    config.blockDim = dim3((unsigned)shape.threads);
    config.dynamicSmemBytes = shape.shared_size;
    config.stream = cuda->stream;
    if (cuda_observe_launch)
        cuda_observe_launch(bytes);
    CHECK(cuda, cudaLaunchKernelEx(&config, kernel, arguments...));
}

constexpr int FOR_EACH_THREADS = 128;

/* A grid-stride loop in which a subwarp of SUBWARP lanes takes each work item. */
template <int SUBWARP, class Body>
__global__ void LAUNCH_BOUNDS(FOR_EACH_THREADS) for_each_kernel(size_t count, Body body)
{
    size_t step = (size_t)gridDim.x * (FOR_EACH_THREADS / SUBWARP);
    for (size_t item = ((size_t)blockIdx.x * FOR_EACH_THREADS + threadIdx.x) / SUBWARP; item < count; item += step) {
        if constexpr (SUBWARP == 1)
            body(item);
        else
            body(item, (int)threadIdx.x % SUBWARP);
    }
}

/* Launches a kernel that calls body(item) for each item in [0, count). With SUBWARP > 1, each lane of the item's
 * subwarp calls body(item, lane). `bytes` has the same meaning as in `launch`. */
template <int SUBWARP = 1, class Body> void for_each(struct device *device, size_t count, size_t bytes, Body body)
{
    size_t blocks = MIN(CEIL_DIV(count * SUBWARP, FOR_EACH_THREADS), (size_t)device->threads * 64);
    launch(device, for_each_kernel<SUBWARP, Body>, {blocks, FOR_EACH_THREADS}, bytes, count, body);
}

/* These butterfly reductions give every lane the result for its subwarp. The whole warp must call them. */
template <int SUBWARP = WARP, class Value> INLINE Value warp_reduce_sum(Value value)
{
    UNROLLED
    for (int distance = SUBWARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int SUBWARP = WARP, class Value> INLINE Value warp_reduce_max(Value value)
{
    UNROLLED
    for (int distance = SUBWARP / 2; distance > 0; distance /= 2) {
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

/* These two functions convert the first (low) or second (high) bf16 element of a register to fp32. */
INLINE float low_to_float(unsigned pair)
{
    return __uint_as_float(pair << 16);
}

INLINE float high_to_float(unsigned pair)
{
    return __uint_as_float(pair & 0xffff0000);
}

/* Kernels load and store rows in vectors of this many elements: 16 bytes of bf16, or 32 of fp32. The functions below
 * take the number of elements `remaining` in the row, which may be above VEC, below it, or not positive. Elements past
 * the end are read as zeros and are not written. A partial or misaligned vector, which real models hardly have, moves
 * element by element, in a loop that needs few registers. */
constexpr int VEC = 8;

INLINE bool is_aligned(const void *address, size_t bytes = 16)
{
    return (uintptr_t)address % bytes == 0;
}

/* `load_packed` and `store_packed` keep a vector in bf16. `load_vector` and `store_vector` convert to and from fp32. */
INLINE uint4 load_packed(const bf16 *from, int remaining)
{
    if (remaining >= VEC && is_aligned(from))
        return *(const uint4 *)from;
    uint4 bits = {};
    ROLLED
    for (int i = MIN(remaining, VEC) - 1; i >= 0; i--)
        bits = {bits.x << 16 | from[i], bits.y << 16 | bits.x >> 16, bits.z << 16 | bits.y >> 16,
                bits.w << 16 | bits.z >> 16};
    return bits;
}

INLINE void store_packed(bf16 *to, int remaining, uint4 bits)
{
    if (remaining >= VEC && is_aligned(to)) {
        *(uint4 *)to = bits;
        return;
    }
    ROLLED
    for (int i = 0; i < MIN(remaining, VEC); i++) {
        to[i] = (bf16)bits.x;
        bits = {bits.x >> 16 | bits.y << 16, bits.y >> 16 | bits.z << 16, bits.z >> 16 | bits.w << 16, bits.w >> 16};
    }
}

INLINE void load_vector(float (&x)[VEC], const bf16 *from, int remaining)
{
    uint4 bits = load_packed(from, remaining);
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    UNROLLED
    for (int i = 0; i < VEC; i++)
        x[i] = i % 2 ? high_to_float(pairs[i / 2]) : low_to_float(pairs[i / 2]);
}

INLINE void store_vector(bf16 *to, int remaining, const float (&x)[VEC])
{
    store_packed(to, remaining,
                 {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])});
}

/* Kernels that mostly move fp32 take half a vector at a time, so that a warp's 16-byte accesses are contiguous. */
constexpr int HALF_VEC = VEC / 2;

INLINE void load_half_vector(float *x, const float *from, int remaining)
{
    if (remaining >= HALF_VEC && is_aligned(from)) {
        float4 loaded = *(const float4 *)from;
        x[0] = loaded.x, x[1] = loaded.y, x[2] = loaded.z, x[3] = loaded.w;
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++)
        x[i] = i < remaining ? from[i] : 0;
}

INLINE void store_half_vector(float *to, int remaining, const float *x)
{
    if (remaining >= HALF_VEC && is_aligned(to)) {
        *(float4 *)to = {x[0], x[1], x[2], x[3]};
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++)
        if (i < remaining)
            to[i] = x[i];
}

INLINE void load_half_vector(float *x, const bf16 *from, int remaining)
{
    uint2 bits;
    if (remaining >= HALF_VEC && is_aligned(from, sizeof bits)) {
        bits = *(const uint2 *)from;
    } else {
        uint4 packed = load_packed(from, MIN(remaining, HALF_VEC));
        bits = {packed.x, packed.y};
    }
    x[0] = low_to_float(bits.x), x[1] = high_to_float(bits.x), x[2] = low_to_float(bits.y),
    x[3] = high_to_float(bits.y);
}

INLINE void store_half_vector(bf16 *to, int remaining, const float *x)
{
    const uint2 bits = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
    if (remaining >= HALF_VEC && is_aligned(to, sizeof bits))
        *(uint2 *)to = bits;
    else
        store_packed(to, MIN(remaining, HALF_VEC), {bits.x, bits.y, 0, 0});
}

INLINE void load_vector(float (&x)[VEC], const float *from, int remaining)
{
    load_half_vector(x, from, remaining);
    load_half_vector(x + HALF_VEC, from + HALF_VEC, remaining - HALF_VEC);
}

INLINE void store_vector(float *to, int remaining, const float (&x)[VEC])
{
    store_half_vector(to, remaining, x);
    store_half_vector(to + HALF_VEC, remaining - HALF_VEC, x + HALF_VEC);
}

/* Starts to copy a vector into 16 aligned bytes of shared memory. The data is visible after cp_async_commit,
 * cp_async_wait and a barrier. `from` must point into global memory even if no elements remain. */
INLINE void copy_vector_async(bf16 *to, const bf16 *from, int remaining)
{
    if (is_aligned(from))
        cp_async(to, from, MAX(MIN(remaining, VEC), 0) * (int)sizeof(bf16));
    else
        *(uint4 *)to = load_packed(from, remaining);
}

INLINE float sigmoid(float x)
{
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

INLINE float silu_derivative(float x)
{
    float s = sigmoid(x);
    return fmaf(x * s, 1 - s, s);
}

/* A sort key packs a value and its column into one integer. The key is higher for a higher value, and among equal
 * values for the earlier column. No two columns have the same key, not even with NaNs. */
typedef unsigned long long sort_key;

INLINE sort_key sort_key_of(float value, int column)
{
    unsigned bits = __float_as_uint(value + 0); /* the addition turns -0 into +0, so that the two tie */
    return (sort_key)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (unsigned)(INT32_MAX - column);
}

INLINE int sort_key_column(sort_key key)
{
    return INT32_MAX - (int)(key & INT32_MAX);
}
