/* The stand-in's version of kernels/cuda/ptx.cuh. It replaces that header by coming first in the include path. */
#pragma once

#include <cuda_runtime.h>

#define MAIN_LOOP stand_in::main_loop counted_scope;

__forceinline__ void mma(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line = __builtin_LINE())
{
    typedef float floats __attribute__((ext_vector_type(4)));
    stand_in::words left = {a[0], a[1], a[2], a[3]}, right = {b0, b1};
    floats before = {acc[0], acc[1], acc[2], acc[3]};
    floats after = (floats)stand_in::multiply_matrices(left, right, (stand_in::words)before, line);
    acc[0] = after.x, acc[1] = after.y, acc[2] = after.z, acc[3] = after.w;
}

__forceinline__ void ldmatrix(unsigned (&out)[4], const void *row, int line = __builtin_LINE())
{
    stand_in::words loaded = stand_in::load_matrices(row, false, line);
    out[0] = loaded.x, out[1] = loaded.y, out[2] = loaded.z, out[3] = loaded.w;
}

__forceinline__ void ldmatrix_transposed(unsigned (&out)[4], const void *row, int line = __builtin_LINE())
{
    stand_in::words loaded = stand_in::load_matrices(row, true, line);
    out[0] = loaded.x, out[1] = loaded.y, out[2] = loaded.z, out[3] = loaded.w;
}

__forceinline__ void cp_async(void *to, const void *from, int size)
{
    stand_in::start_copy(to, from, size);
}

__forceinline__ void cp_async_commit()
{
    stand_in::commit_copies();
}

template <int PENDING>
__forceinline__ void cp_async_wait(const char *file = __builtin_FILE(), int line = __builtin_LINE())
{
    if (!stand_in::is_line_skipped(file, line))
        stand_in::finish_copies(PENDING);
}

/* Results that would be subnormal are flushed to zero. */
__forceinline__ float fast_exp2(float x)
{
    return x < -126 ? 0 : exp2f(x);
}

/* Ties go to the even number, and every NaN becomes the canonical one. */
__forceinline__ unsigned pack_bf16(float low, float high)
{
    unsigned first = __float_as_uint(low), second = __float_as_uint(high);
    first = low != low ? 0x7fff : (first + 0x7fff + (first >> 16 & 1)) >> 16;
    second = high != high ? 0x7fff : (second + 0x7fff + (second >> 16 & 1)) >> 16;
    return first | second << 16;
}

/* The result is first rounded to fp32, which makes no difference to a bare product or to a sum of small integers. */
__forceinline__ unsigned fma_bf16(unsigned a, unsigned b, unsigned c)
{
    return pack_bf16(
        fmaf(__uint_as_float(a << 16), __uint_as_float(b << 16), __uint_as_float(c << 16)),
        fmaf(__uint_as_float(a & 0xffff0000), __uint_as_float(b & 0xffff0000), __uint_as_float(c & 0xffff0000)));
}
