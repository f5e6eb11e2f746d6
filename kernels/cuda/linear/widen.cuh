/* Widens a code tile (see kernels/cuda/weights.h) to bf16, in registers. Each lane takes one output. A weight gets the
 * value that kernels/format.h defines, rounded to bf16.
 *
 * The format, the type of scale and the place where a group ends are the same for the whole warp, so no branch here
 * diverges. */
#pragma once

#include "kernels/cuda/linear/warp_tile.cuh"

static_assert(CODE_TILE == WARP && CODE_TILE == STRIP && GROUP_MULTIPLE % CODE_TILE == 0);

constexpr int TILE_VECTORS = CODE_TILE / VEC, TILE_PAIRS = CODE_TILE / 2;

/* Constants of two equal bf16 numbers. Adding minus zero changes no number. */
constexpr unsigned ONE = 0x3f803f80, MINUS_ZERO = 0x80008000, MINUS_136 = 0xc308c308, TWO_TO_126 = 0x7e807e80;

/* Returns the values of a word's pair of codes number `index`, before they are scaled.
 *
 * The bits of a floating-point code move to the sign, the end of the exponent and the start of the mantissa of a bf16.
 * That is its value with another exponent bias, even if it is subnormal, and a power of two corrects the bias. For FP8
 * that is left to the scale: see FP8_SCALE_LIMIT. An integer code becomes the mantissa of 128 + code. */
template <enum format FORMAT> INLINE unsigned decode_pair(unsigned word, int index)
{
    if (FORMAT == FORMAT_FP8) {
        const unsigned magnitudes = index ? word >> 4 : word << 4, signs = index ? word : word << 8;
        return (magnitudes & 0x07f007f0) | (signs & 0x80008000);
    }
    if (FORMAT == FORMAT_INT4)
        return fma_bf16((word >> 4 * index & 0x000f000f) | 0x43004300, ONE, MINUS_136);
    /* The product has two copies of each code, of which one gives the sign and the other the magnitude. */
    const int shift = index % 2 * 4;
    const unsigned copies = (word >> index / 2 * 8 & 0x000f000f << shift) * (0x1040 >> shift);
    return fma_bf16(copies & 0x81c081c0, TWO_TO_126, MINUS_ZERO);
}

template <enum format FORMAT> INLINE void decode(unsigned (&pairs)[TILE_PAIRS], const uint4 *chunks)
{
    constexpr int PAIRS_PER_WORD = FORMAT == FORMAT_FP8 ? 2 : 4, PAIRS_PER_CHUNK = 4 * PAIRS_PER_WORD;
    UNROLLED
    for (int first = 0; first < TILE_PAIRS; first += PAIRS_PER_CHUNK) {
        const uint4 codes = chunks[first / PAIRS_PER_CHUNK * CODE_TILE + threadIdx.x % WARP];
        UNROLLED
        for (int i = 0; i < PAIRS_PER_CHUNK; i++)
            pairs[first + i] = decode_pair<FORMAT>(word_of(codes, i / PAIRS_PER_WORD), i % PAIRS_PER_WORD);
    }
}

/* Like scale_read, for an array that is aligned to 4 bytes. */
INLINE float load_scale(enum scale_type type, const unsigned *scales, unsigned index)
{
    const unsigned byte = index * (unsigned)scale_size(type), bits = scales[byte / 4] >> byte % 4 * 8;
    if (type == SCALE_F16)
        return float_from_f16((uint16_t)bits);
    return __uint_as_float(type == SCALE_F32 ? bits : type == SCALE_BF16 ? bits << 16 : (bits & 0xff) << 23);
}

/* Returns the group of the code tile that starts at an input. */
INLINE unsigned tile_group(const struct quantization &quantization, int input)
{
    return (unsigned)(quantization.offset + input) / (unsigned)quantization.group;
}

/* Returns how many of a code tile's inputs belong to its group. That is CODE_TILE, unless the matrix is a slice that
 * starts at an odd place. The other inputs then belong to the next group. */
INLINE int tile_split(const struct quantization &quantization, int input, int inputs)
{
    if (quantization.offset % CODE_TILE == 0)
        return CODE_TILE;
    const int split = (int)(tile_group(quantization, input) + 1) * quantization.group - quantization.offset - input;
    return split < MIN(CODE_TILE, inputs - input) ? split : CODE_TILE;
}

/* Sets `vectors` to the lane's weights. `chunks` is the code tile, and `scales` the strip's scales from its group on.
 */
INLINE void widen_tile(uint4 (&vectors)[TILE_VECTORS], const struct quantization &quantization, const uint4 *chunks,
                       const unsigned *scales, int split)
{
    unsigned pairs[TILE_PAIRS];
    if (quantization.format == FORMAT_FP8)
        decode<FORMAT_FP8>(pairs, chunks);
    else if (quantization.format == FORMAT_MXFP4)
        decode<FORMAT_MXFP4>(pairs, chunks);
    else
        decode<FORMAT_INT4>(pairs, chunks);

    auto scale_in_fp32 = [&](auto scale_of) {
        UNROLLED
        for (int i = 0; i < TILE_PAIRS; i++)
            pairs[i] =
                pack_bf16(low_to_float(pairs[i]) * scale_of(2 * i), high_to_float(pairs[i]) * scale_of(2 * i + 1));
    };
    const enum scale_type type = quantization.scale_type;
    const float correction = quantization.format == FORMAT_FP8 ? 0x1p120F : 1;
    const float scale = load_scale(type, scales, threadIdx.x % WARP) * correction;
    if (split < CODE_TILE) {
        const float next = load_scale(type, scales, CODE_TILE + threadIdx.x % WARP) * correction;
        scale_in_fp32([&](int input) { return input < split ? scale : next; });
    } else if (type == SCALE_F32 || type == SCALE_F16) {
        scale_in_fp32([&](int) { return scale; });
    } else { /* the scale is exact in bf16, so one instruction gives the same bits */
        const unsigned both = pack_bf16(scale, scale);
        UNROLLED
        for (int i = 0; i < TILE_PAIRS; i++)
            pairs[i] = fma_bf16(pairs[i], both, MINUS_ZERO);
    }
    UNROLLED
    for (int v = 0; v < TILE_VECTORS; v++)
        vectors[v] = {pairs[4 * v], pairs[4 * v + 1], pairs[4 * v + 2], pairs[4 * v + 3]};
}
