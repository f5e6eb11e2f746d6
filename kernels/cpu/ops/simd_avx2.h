/* The primitives of simd.h for AVX2, where a vector is two registers. */
#pragma once

#include "kernels/cpu/ops/simd_x86.h"

#define TARGET_NAME "avx2"
#define ACCUMULATORS 6

typedef struct {
    __m256 low, high;
} vec;

#define BINARY(name, intrinsic)                                           \
    INLINE vec name(vec a, vec b)                                         \
    {                                                                     \
        return (vec){intrinsic(a.low, b.low), intrinsic(a.high, b.high)}; \
    }
BINARY(vec_add, _mm256_add_ps)
BINARY(vec_sub, _mm256_sub_ps)
BINARY(vec_mul, _mm256_mul_ps)
BINARY(vec_div, _mm256_div_ps)
BINARY(vec_max, _mm256_max_ps)
BINARY(vec_min, _mm256_min_ps)
#undef BINARY

INLINE vec vec_splat(float value)
{
    return (vec){_mm256_set1_ps(value), _mm256_set1_ps(value)};
}

INLINE vec vec_load(const float *from)
{
    return (vec){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}

INLINE __m256 upcast_bf16(const uint16_t *from)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)), 16));
}

INLINE vec vec_load_bf16(const uint16_t *from)
{
    return (vec){upcast_bf16(from), upcast_bf16(from + 8)};
}

INLINE vec vec_load_f16(const uint16_t *from)
{
    const __m128i *halves = (const __m128i *)from;
    return (vec){_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}

INLINE __m256 upcast_e8m0(const uint8_t *from)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)), 23));
}

INLINE vec vec_load_e8m0(const uint8_t *from)
{
    return (vec){upcast_e8m0(from), upcast_e8m0(from + 8)};
}

/* Sign extension puts a code's sign on top, and the rest of it at the bottom of a float's exponent. That turns an E4M3
 * subnormal into a subnormal float, which is slow on some processors but rare. The conversion from fp16 would avoid
 * them, and halve the speed on AMD's. The first instruction serves two of the bytes. */
#define E4M3_FACTOR 0x1p120F
INLINE __m256 upcast_e4m3(__m256 bits, size_t index)
{
    __m256i lanes = _mm256_castps_si256(bits);
    __m256i pair = index % 2 ? _mm256_srai_epi16(lanes, 4) : _mm256_maddubs_epi16(_mm256_set1_epi16(16), lanes);
    return _mm256_castsi256_ps(
        _mm256_and_si256(index < 2 ? _mm256_slli_epi32(pair, 16) : pair, _mm256_set1_epi32((int)0x87f00000)));
}

INLINE vec vec_from_e4m3(vec bits, size_t index)
{
    return (vec){upcast_e4m3(bits.low, index), upcast_e4m3(bits.high, index)};
}

INLINE vec vec_look_up_nibbles(const int8_t table[16], const uint8_t *bytes, bool high)
{
    return (vec){_mm256_castsi256_ps(look_up_nibbles(table, bytes, high)),
                 _mm256_castsi256_ps(look_up_nibbles(table, bytes + 32, high))};
}

/* One instruction moves the byte to the top of its lane and clears the others. */
INLINE __m256 upcast_byte(__m256 bits, size_t index)
{
    const int top = (int)index << 24 | 0x808080, next = 4 << 24;
    __m256i lanes = _mm256_castps_si256(bits);
    __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi32(top, top + next, top + 2 * next, top + 3 * next));
    return _mm256_cvtepi32_ps(index == 0   ? _mm256_slli_epi32(lanes, 24)
                              : index == 3 ? _mm256_and_si256(lanes, _mm256_set1_epi32((int)0xff000000))
                                           : _mm256_shuffle_epi8(lanes, order));
}

INLINE vec vec_from_byte(vec bits, size_t index)
{
    return (vec){upcast_byte(bits.low, index), upcast_byte(bits.high, index)};
}

INLINE void vec_store(float *to, vec value)
{
    _mm256_storeu_ps(to, value.low);
    _mm256_storeu_ps(to + 8, value.high);
}

INLINE vec vec_sqrt(vec x)
{
    return (vec){_mm256_sqrt_ps(x.low), _mm256_sqrt_ps(x.high)};
}

INLINE vec vec_fma(vec a, vec b, vec c)
{
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE vec vec_zero_if_below(vec x, vec limit, vec value)
{
    return (vec){_mm256_and_ps(_mm256_cmp_ps(x.low, limit.low, _CMP_NLT_UQ), value.low),
                 _mm256_and_ps(_mm256_cmp_ps(x.high, limit.high, _CMP_NLT_UQ), value.high)};
}

INLINE vec vec_to_exponent(vec x)
{
    return (vec){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.low), 23)),
                 _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.high), 23))};
}
