/* Portable SIMD: `vec` is a vector of LANES floats on every instruction set, and the row_* functions apply it to
 * arrays. Since the width is the same everywhere, sums add in the same order, and all targets that have a fused
 * multiply-add give the same bits. */
#pragma once

#include "kernels/cpu/state.h"

#include <math.h>

#define INLINE static inline __attribute__((always_inline))

/* Sanitized builds do not unroll: with every access instrumented, unrolled kernels take minutes to compile. */
#ifdef SANITIZED
#define UNROLLED
#define UNROLLED_IN_PART
#define UNROLLED_IN_FULL
#else
#define UNROLLED _Pragma("GCC unroll 6")
#define UNROLLED_IN_PART _Pragma("GCC unroll 4")
#define UNROLLED_IN_FULL _Pragma("GCC unroll 16")
#endif

/* Each target's header defines the type `vec`, ACCUMULATORS (how many vectors of sums fit in the registers beside a
 * matmul's operands), and these functions:
 *     vec_splat (broadcasts a float), vec_load, vec_load_bf16, vec_load_f16, vec_store
 *     vec_add, vec_sub, vec_mul, vec_div, vec_sqrt
 *     vec_fma(a, b, c):                    a * b + c
 *     vec_max(a, b), vec_min(a, b):        the result is b if either is NaN
 *     vec_zero_if_below(x, limit, value):  0 where x < limit, and `value` elsewhere
 *     vec_to_exponent:                     shifts each float's lowest 9 bits into its sign and exponent
 *     transpose_8x8:                       transposes an 8 x 8 square of floats in memory
 * For quantized weights, a vector can also hold four bytes in each lane, with these functions:
 *     vec_look_up_nibbles(table, bytes, high):  maps the low or high halves of 4 * LANES bytes through 16 entries
 *     vec_from_byte(bits, index):               one byte of each lane, as a signed integer times 2^24
 *     vec_from_e4m3(bits, index):               one byte of each lane, as an E4M3 number divided by E4M3_FACTOR
 *     vec_load_e8m0:                            loads LANES scales of one byte each */
#if defined(TARGET_AVX512)
#include "kernels/cpu/ops/simd_avx512.h"
#elif defined(TARGET_AVX2)
#include "kernels/cpu/ops/simd_avx2.h"
#else
#include "kernels/cpu/ops/simd_portable.h"
#endif

INLINE vec vec_zero(void)
{
    return vec_splat(0);
}

/* Loads LANES elements of any dtype, from element `index` on, and converts them to fp32. */
INLINE vec vec_load_as(enum dtype dtype, const void *data, size_t index)
{
    if (dtype == DTYPE_F32)
        return vec_load((const float *)data + index);
    const uint16_t *halves = (const uint16_t *)data + index;
    return dtype == DTYPE_BF16 ? vec_load_bf16(halves) : vec_load_f16(halves);
}

/* Loads LANES floats, or only the `left` that remain in the array, with `filler` in the other lanes. An array's tail
 * thus goes through the same arithmetic as its other elements. */
INLINE vec vec_load_filled(const float *from, size_t left, float filler)
{
    if (left >= LANES)
        return vec_load(from);
    float lanes[LANES];
    for (size_t i = 0; i < LANES; i++)
        lanes[i] = i < left ? from[i] : filler;
    return vec_load(lanes);
}

INLINE vec vec_load_partial(const float *from, size_t left)
{
    return vec_load_filled(from, left, 0);
}

INLINE void vec_store_partial(float *to, size_t left, vec value)
{
    if (left >= LANES) {
        vec_store(to, value);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, value);
    memcpy(to, lanes, left * sizeof *to);
}

/* Adds the lanes in one fixed order. */
INLINE float vec_sum(vec value)
{
    float x[LANES];
    vec_store(x, value);
    for (int i = 0; i < 4; i++)
        x[i] = (x[i] + x[i + 8]) + (x[i + 4] + x[i + 12]);
    return (x[0] + x[2]) + (x[1] + x[3]);
}

/* Returns exp(x) to within 2 units in the last place, as 2^n * exp(r) with x = n log(2) + r and a Taylor series for
 * exp(r). The result is 0 for x < -80, which keeps slow subnormals out of later multiplications. */
INLINE vec vec_exp(vec x)
{
    const vec lowest = vec_splat(-80), rounder = vec_splat(0x1.8p23F + 127);
    vec clamped = vec_min(vec_splat(88), vec_max(lowest, x));
    vec biased = vec_fma(clamped, vec_splat(1.44269504F), rounder);
    vec n = vec_sub(biased, rounder);
    vec r = vec_fma(n, vec_splat(2.12194440e-4F), vec_fma(n, vec_splat(-0.693359375F), clamped));
    vec series = vec_fma(vec_splat(1.0F / 5040), r, vec_splat(1.0F / 720));
    series = vec_fma(series, r, vec_splat(1.0F / 120));
    series = vec_fma(series, r, vec_splat(1.0F / 24));
    series = vec_fma(series, r, vec_splat(1.0F / 6));
    series = vec_fma(series, r, vec_splat(0.5F));
    series = vec_fma(series, r, vec_splat(1));
    series = vec_fma(series, r, vec_splat(1));
    return vec_zero_if_below(x, lowest, vec_mul(series, vec_to_exponent(biased)));
}

INLINE vec vec_sigmoid(vec x)
{
    return vec_div(vec_splat(1), vec_add(vec_splat(1), vec_exp(vec_sub(vec_zero(), x))));
}

/* Returns the derivative of silu at x, given sigmoid(x). */
INLINE vec vec_silu_derivative(vec x, vec sigmoid)
{
    return vec_fma(vec_mul(x, sigmoid), vec_sub(vec_splat(1), sigmoid), sigmoid);
}

INLINE float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* Sets to[c][r] = from[r][c] for a square of LANES x LANES floats. */
INLINE void transpose_square(const float *from, size_t from_stride, float *to, size_t to_stride)
{
    for (size_t r = 0; r < LANES; r += 8)
        for (size_t c = 0; c < LANES; c += 8)
            transpose_8x8(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
}

/* The functions below take arrays of any length. */

INLINE float row_dot(const float *a, const float *b, size_t count)
{
    vec sum = vec_zero();
    for (size_t i = 0; i < count; i += LANES)
        sum = vec_fma(vec_load_partial(a + i, count - i), vec_load_partial(b + i, count - i), sum);
    return vec_sum(sum);
}

INLINE float row_max(const float *x, size_t count)
{
    vec best = vec_splat(-INFINITY);
    for (size_t i = 0; i < count; i += LANES)
        best = vec_max(vec_load_filled(x + i, count - i, -INFINITY), best);
    float lanes[LANES], maximum = -INFINITY;
    vec_store(lanes, best);
    for (int i = 0; i < LANES; i++)
        maximum = lanes[i] > maximum ? lanes[i] : maximum;
    return maximum;
}

/* Returns the sum of exp((x - shift) * factor), and stores the terms unless `out` is NULL. */
INLINE float row_exp(const float *x, size_t count, float shift, float factor, float *out)
{
    vec sum = vec_zero();
    for (size_t i = 0; i < count; i += LANES) {
        vec shifted = vec_sub(vec_load_filled(x + i, count - i, -INFINITY), vec_splat(shift));
        vec term = vec_exp(vec_mul(shifted, vec_splat(factor)));
        sum = vec_add(sum, term);
        if (out)
            vec_store_partial(out + i, count - i, term);
    }
    return vec_sum(sum);
}

INLINE void row_scale(const float *x, size_t count, float factor, float *out)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store_partial(out + i, count - i, vec_mul(vec_load_partial(x + i, count - i), vec_splat(factor)));
}

INLINE void row_add(const float *a, const float *b, size_t count, float *out)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store_partial(out + i, count - i,
                          vec_add(vec_load_partial(a + i, count - i), vec_load_partial(b + i, count - i)));
}

/* Returns whether any lane is greater than `limit`. */
INLINE bool vec_any_above(vec x, float limit)
{
    return vec_sum(vec_zero_if_below(vec_splat(limit), x, vec_splat(1))) < LANES;
}

/* Sets `best` to the indexes of the `count` largest elements, largest first; a tie goes to the lower index. The indexes
 * are distinct even if x has NaNs. Once the list is full, whole vectors that cannot enter it are skipped. */
INLINE void row_top_k(const float *x, int width, int count, int32_t *best)
{
    for (int column = 0; column < width; column++) {
        while (column >= count && column % LANES == 0 && width - column > LANES &&
               !vec_any_above(vec_load(x + column), x[best[count - 1]]))
            column += LANES;
        int slot = column < count ? column : count;
        for (; slot > 0 && x[column] > x[best[slot - 1]]; slot--)
            if (slot < count)
                best[slot] = best[slot - 1];
        if (slot < count)
            best[slot] = column;
    }
}
