/* The primitives of simd.h for AVX-512, where a vector is one register. */
#pragma once

#include "kernels/cpu/ops/simd_x86.h"

#define TARGET_NAME "avx512"
#define ACCUMULATORS 24

typedef __m512 vec;

#define vec_splat _mm512_set1_ps
#define vec_load _mm512_loadu_ps
#define vec_store _mm512_storeu_ps
#define vec_add _mm512_add_ps
#define vec_sub _mm512_sub_ps
#define vec_mul _mm512_mul_ps
#define vec_div _mm512_div_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_sqrt _mm512_sqrt_ps
#define vec_fma _mm512_fmadd_ps

INLINE vec vec_load_bf16(const uint16_t *from)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)), 16));
}

INLINE vec vec_load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vec vec_load_e8m0(const uint8_t *from)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from)), 23));
}

/* E4M3's subnormals become those of fp16, which cost no time. */
#define E4M3_FACTOR 0x1p8F
INLINE vec vec_from_e4m3(vec bits, size_t index)
{
    __m512i shifted = _mm512_srai_epi32(_mm512_slli_epi32(_mm512_castps_si512(bits), (unsigned)(24 - 8 * index)), 17);
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_and_si512(shifted, _mm512_set1_epi32(0xbf80))));
}

INLINE vec vec_look_up_nibbles(const int8_t table[16], const uint8_t *bytes, bool high)
{
    __m512i low_lanes = _mm512_castsi256_si512(look_up_nibbles(table, bytes, high));
    return _mm512_castsi512_ps(_mm512_inserti64x4(low_lanes, look_up_nibbles(table, bytes + 32, high), 1));
}

INLINE vec vec_from_byte(vec bits, size_t index)
{
    __m512i shifted = _mm512_slli_epi32(_mm512_castps_si512(bits), (unsigned)(24 - 8 * index));
    return _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32((int)0xff000000)));
}

INLINE vec vec_zero_if_below(vec x, vec limit, vec value)
{
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, limit, _CMP_NLT_UQ), value);
}

INLINE vec vec_to_exponent(vec x)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}
