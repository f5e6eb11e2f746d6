/* The primitives of simd.h for any processor. A vector is four of the compiler's 128-bit vectors ("quads"), which
 * become NEON or SSE registers. */
#pragma once

#define TARGET_NAME "portable"
#define ACCUMULATORS 6

typedef float quad __attribute__((vector_size(16)));
typedef uint32_t quad_bits __attribute__((vector_size(16)));
typedef int32_t quad_integers __attribute__((vector_size(16)));

typedef struct {
    quad part[4];
} vec;

/* Expands to a function body that returns the vector whose part i is `expression`. */
#define PARTWISE(expression)           \
    vec result;                        \
    UNROLLED_IN_PART                   \
    for (size_t i = 0; i < 4; i++)     \
        result.part[i] = (expression); \
    return result

/* Builds a quad by applying the macro `element` to the lane numbers 0 to 3. */
#define QUAD(element) ((quad){element(0), element(1), element(2), element(3)})

INLINE quad quad_load(const float *from)
{
    quad value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE quad quad_choose(quad_bits mask, quad yes, quad no)
{
    return (quad)((mask & (quad_bits)yes) | (~mask & (quad_bits)no));
}

INLINE vec vec_splat(float value)
{
    PARTWISE(((quad){value, value, value, value}));
}

INLINE vec vec_load(const float *from)
{
    PARTWISE(quad_load(from + 4 * i));
}

INLINE vec vec_load_bf16(const uint16_t *from)
{
    PARTWISE((quad)((quad_bits){from[4 * i], from[4 * i + 1], from[4 * i + 2], from[4 * i + 3]} << 16));
}

#define UPCAST(lane) float_from_f16(from[4 * i + (lane)])
INLINE vec vec_load_f16(const uint16_t *from)
{
    PARTWISE(QUAD(UPCAST));
}

INLINE vec vec_load_e8m0(const uint8_t *from)
{
    PARTWISE((quad)((quad_bits){from[4 * i], from[4 * i + 1], from[4 * i + 2], from[4 * i + 3]} << 23));
}

/* Returns one byte of each lane at its top, with zeros below. */
INLINE quad_integers quad_byte(quad bits, size_t index)
{
    return (quad_integers)((quad_bits)bits >> 8 * index << 24);
}

#define E4M3_FACTOR 0x1p120F
INLINE vec vec_from_e4m3(vec bits, size_t index)
{
    PARTWISE((quad)((quad_bits)(quad_byte(bits.part[i], index) >> 4) & 0x87f00000));
}

INLINE vec vec_look_up_nibbles(const int8_t table[16], const uint8_t *bytes, bool high)
{
    vec result;
    int8_t entries[sizeof result];
    for (size_t i = 0; i < sizeof entries; i++)
        entries[i] = table[high ? bytes[i] >> 4 : bytes[i] & 15];
    memcpy(&result, entries, sizeof result);
    return result;
}

INLINE vec vec_from_byte(vec bits, size_t index)
{
    PARTWISE(__builtin_convertvector(quad_byte(bits.part[i], index), quad));
}

INLINE void vec_store(float *to, vec value)
{
    UNROLLED_IN_PART
    for (size_t i = 0; i < 4; i++)
        memcpy(to + 4 * i, &value.part[i], sizeof(quad));
}

INLINE vec vec_add(vec a, vec b)
{
    PARTWISE(a.part[i] + b.part[i]);
}

INLINE vec vec_sub(vec a, vec b)
{
    PARTWISE(a.part[i] - b.part[i]);
}

INLINE vec vec_mul(vec a, vec b)
{
    PARTWISE(a.part[i] * b.part[i]);
}

INLINE vec vec_div(vec a, vec b)
{
    PARTWISE(a.part[i] / b.part[i]);
}

INLINE vec vec_max(vec a, vec b)
{
    PARTWISE(quad_choose((quad_bits)(a.part[i] > b.part[i]), a.part[i], b.part[i]));
}

INLINE vec vec_min(vec a, vec b)
{
    PARTWISE(quad_choose((quad_bits)(a.part[i] < b.part[i]), a.part[i], b.part[i]));
}

#define ROOT(lane) sqrtf(x.part[i][lane])
INLINE vec vec_sqrt(vec x)
{
    PARTWISE(QUAD(ROOT));
}

#if defined(__aarch64__)
#include <arm_neon.h>
#define quad_fma(a, b, c) vfmaq_f32(c, a, b)
#else
#define quad_fma(a, b, c) ((a) * (b) + (c))
#endif
INLINE vec vec_fma(vec a, vec b, vec c)
{
    PARTWISE(quad_fma(a.part[i], b.part[i], c.part[i]));
}

INLINE vec vec_zero_if_below(vec x, vec limit, vec value)
{
    PARTWISE((quad)(~(quad_bits)(x.part[i] < limit.part[i]) & (quad_bits)value.part[i]));
}

INLINE vec vec_to_exponent(vec x)
{
    PARTWISE((quad)((quad_bits)x.part[i] << 23));
}

INLINE void transpose_8x8(const float *from, size_t from_stride, float *to, size_t to_stride)
{
    for (size_t r = 0; r < 8; r++)
        for (size_t c = 0; c < 8; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}
