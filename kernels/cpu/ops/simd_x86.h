/* What simd_avx2.h and simd_avx512.h share. */
#pragma once

#include <immintrin.h>

INLINE __m256 load_halves(const float *low, const float *high)
{
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
}

INLINE void transpose_8x8(const float *from, size_t from_stride, float *to, size_t to_stride)
{
    for (size_t c = 0; c < 8; c += 4) {
        __m256 r0 = load_halves(from + c, from + 4 * from_stride + c);
        __m256 r1 = load_halves(from + from_stride + c, from + 5 * from_stride + c);
        __m256 r2 = load_halves(from + 2 * from_stride + c, from + 6 * from_stride + c);
        __m256 r3 = load_halves(from + 3 * from_stride + c, from + 7 * from_stride + c);
        __m256 low01 = _mm256_unpacklo_ps(r0, r1), high01 = _mm256_unpackhi_ps(r0, r1);
        __m256 low23 = _mm256_unpacklo_ps(r2, r3), high23 = _mm256_unpackhi_ps(r2, r3);
        _mm256_storeu_ps(to + c * to_stride, _mm256_shuffle_ps(low01, low23, _MM_SHUFFLE(1, 0, 1, 0)));
        _mm256_storeu_ps(to + (c + 1) * to_stride, _mm256_shuffle_ps(low01, low23, _MM_SHUFFLE(3, 2, 3, 2)));
        _mm256_storeu_ps(to + (c + 2) * to_stride, _mm256_shuffle_ps(high01, high23, _MM_SHUFFLE(1, 0, 1, 0)));
        _mm256_storeu_ps(to + (c + 3) * to_stride, _mm256_shuffle_ps(high01, high23, _MM_SHUFFLE(3, 2, 3, 2)));
    }
}

INLINE __m256i look_up_nibbles(const int8_t table[16], const uint8_t *bytes, bool high)
{
    __m256i loaded = _mm256_loadu_si256((const __m256i *)bytes);
    __m256i nibbles = _mm256_and_si256(high ? _mm256_srli_epi32(loaded, 4) : loaded, _mm256_set1_epi8(15));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), nibbles);
}
