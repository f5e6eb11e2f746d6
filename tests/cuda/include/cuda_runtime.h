/* CUDA's device-side keywords, vector types and intrinsics, for a host compiler. */
#pragma once

#include "tests/cuda/threads.h"

#include <cmath>
#include <cstring>
#include <type_traits>

/* AddressSanitizer turns copies of structures into calls, which counts.cc must see too. These labels are local to each
 * object file, so only the kernels' calls are redirected. */
asm(".pushsection .text\n"
    "__asan_memcpy: __asan_memmove: jmp stand_in_memmove@PLT\n"
    "__asan_memset: jmp stand_in_memset@PLT\n"
    ".popsection");
#define memcpy __builtin_memcpy
#define memset __builtin_memset

#undef __shared__
#undef __device__
#undef __global__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__
#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() stand_in::block_barrier(__FILE__, __LINE__)
#define __syncwarp() stand_in::warp_barrier(__FILE__, __LINE__)

/* The host compiler would copy the toolkit's vector types member by member. These replacements are copied in one
 * aligned access, as on a GPU. */
#define STAND_IN_SINGLE_ACCESS_COPY(vector, count)                            \
    typedef Element whole __attribute__((ext_vector_type(count), may_alias)); \
    vector() = default;                                                       \
    __forceinline__ vector(const vector &other)                               \
    {                                                                         \
        *this = other;                                                        \
    }                                                                         \
    __forceinline__ vector &operator=(const vector &other)                    \
    {                                                                         \
        *(whole *)this = *(const whole *)&other;                              \
        return *this;                                                         \
    }

template <class Element> struct alignas(2 * sizeof(Element)) stand_in_vector2 {
    Element x, y;
    __forceinline__ constexpr stand_in_vector2(Element x, Element y = 0) : x(x), y(y)
    {
    }
    STAND_IN_SINGLE_ACCESS_COPY(stand_in_vector2, 2)
};

template <class Element> struct alignas(4 * sizeof(Element)) stand_in_vector4 {
    Element x, y, z, w;
    __forceinline__ constexpr stand_in_vector4(Element x, Element y = 0, Element z = 0, Element w = 0)
        : x(x), y(y), z(z), w(w)
    {
    }
    STAND_IN_SINGLE_ACCESS_COPY(stand_in_vector4, 4)
};

#define float2 stand_in_vector2<float>
#define float4 stand_in_vector4<float>
#define int2 stand_in_vector2<int>
#define int4 stand_in_vector4<int>
#define uint2 stand_in_vector2<unsigned>
#define uint4 stand_in_vector4<unsigned>
#define make_float2 float2
#define make_float4 float4
#define make_int2 int2
#define make_int4 int4
#define make_uint2 uint2
#define make_uint4 uint4

namespace stand_in
{

/* Returns the value of lane `index` in the caller's section of `width` lanes, or the caller's own value if `index` is
 * out of range. */
template <class Value> __forceinline__ Value shuffle_within(unsigned mask, Value value, int index, int width, int line)
{
    static_assert(std::is_arithmetic_v<Value> && sizeof value <= 8);
    unsigned lane = threadIdx.x % LANES, source = index >= 0 && index < width ? (lane & -width) + index : lane;
    words bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle(mask, bits, source, line);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

} // namespace stand_in

template <class Value>
__forceinline__ Value __shfl_sync(unsigned mask, Value value, int lane, int width = 32, int line = __builtin_LINE())
{
    return stand_in::shuffle_within(mask, value, lane & (width - 1), width, line);
}

template <class Value>
__forceinline__ Value __shfl_xor_sync(unsigned mask, Value value, int bits, int width = 32, int line = __builtin_LINE())
{
    if (bits >= width)
        stand_in::refuse("a shuffle across its sections is not supported");
    return stand_in::shuffle_within(mask, value, (int)(threadIdx.x & (width - 1)) ^ bits, width, line);
}

template <class Value>
__forceinline__ Value __shfl_up_sync(unsigned mask, Value value, int delta, int width = 32, int line = __builtin_LINE())
{
    return stand_in::shuffle_within(mask, value, (int)(threadIdx.x & (width - 1)) - delta, width, line);
}

template <class Value>
__forceinline__ Value __shfl_down_sync(unsigned mask, Value value, int delta, int width = 32,
                                       int line = __builtin_LINE())
{
    return stand_in::shuffle_within(mask, value, (int)(threadIdx.x & (width - 1)) + delta, width, line);
}

#define __ballot_sync(mask, vote) stand_in::ballot(mask, vote, __LINE__)
#define __any_sync(mask, vote) (__ballot_sync(mask, vote) != 0)
#define __all_sync(mask, vote) (__ballot_sync(mask, !(vote)) == 0)

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __float_as_uint(value) __builtin_bit_cast(unsigned, (float)(value))
#define __float_as_int(value) __builtin_bit_cast(int, (float)(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __int_as_float(bits) __builtin_bit_cast(float, (int)(bits))
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __ldg(address) (*(address))

__forceinline__ int __clz(int bits)
{
    return bits ? __builtin_clz((unsigned)bits) : 32;
}

__forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector)
{
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

/* The reciprocal of a huge divisor is flushed to zero. */
__forceinline__ float __fdividef(float x, float y)
{
    return x * (__builtin_fabsf(y) > 0x1p126F ? __builtin_copysignf(0, y) : 1 / y);
}

__forceinline__ float rsqrtf(float x)
{
    return 1 / __builtin_sqrtf(x);
}

template <class A, class B> __forceinline__ std::common_type_t<A, B> min(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y < x || x != x ? y : x;
}

template <class A, class B> __forceinline__ std::common_type_t<A, B> max(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y > x || x != x ? y : x;
}

/* The arguments are copied at the launch, but what they point to is read only when the kernel runs. */
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments... arguments)
{
    static_assert((sizeof(Parameters) + ... + 0) <= 4096);
    return stand_in::launch(config, (const void *)kernel, [=] { kernel(arguments...); });
}
