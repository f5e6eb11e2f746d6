/* Random weights, for running a model without reading its weight files. An element depends only on the seed and on its
 * row and column in the whole tensor, so every device and every way of sharding gives the same weights.
 * scripts/gpu/weights.py has the same formula for PyTorch, for weights that are not quantized. */
#pragma once

#include "kernels/format.h"
#include "kernels/region.h"

/* A shard of a tensor whose elements are uniformly distributed between centre - amplitude and centre + amplitude. In
 * the functions, `output` and `input` count from the start of the shard. */
struct random_matrix {
    uint32_t seed;
    struct region region; /* where the shard lies in the whole tensor */
    float centre, amplitude;
};

/* The multipliers are below 2^31, so that PyTorch can compute the same hash in signed 64-bit integers. */
static inline HOST_DEVICE uint32_t random_matrix_hash(uint32_t bits)
{
    bits = (bits ^ bits >> 16) * 0x21f0aaad;
    bits = (bits ^ bits >> 15) * 0x735a2d97;
    return bits ^ bits >> 15;
}

static inline HOST_DEVICE uint32_t random_matrix_bits(const struct random_matrix *shard, uint32_t output,
                                                      uint32_t input)
{
    struct region at = region_at(shard->region, output, input);
    return random_matrix_hash(random_matrix_hash(shard->seed + at.row) + at.column);
}

/* Returns the bf16 bits of one element. */
static inline HOST_DEVICE uint16_t random_matrix_element(const struct random_matrix *shard, uint32_t output,
                                                         uint32_t input)
{
    uint32_t bits = random_matrix_bits(shard, output, input);
    float value = ((float)(bits >> 8) * 0x1p-23F - 1) * shard->amplitude + shard->centre;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); /* rounds to nearest, ties to even */
}

/* Returns the code of one element of a quantized matrix. The values are symmetric about zero, and below 2 in FP8. */
static inline HOST_DEVICE uint32_t random_matrix_code(const struct random_matrix *shard, enum format format,
                                                      uint32_t output, uint32_t input)
{
    uint32_t bits = random_matrix_bits(shard, output, input);
    return format == FORMAT_FP8 ? (bits & 0x9f) | 0x20 : format == FORMAT_MXFP4 ? bits & 15 : 1 + bits % 15;
}

/* Returns the bits of an output's scale for one of its groups, to be stored in scale_size() bytes. A scale is one of
 * the two powers of two that come nearest to the variance of plain weights, so every weight is exact in bf16. */
static inline HOST_DEVICE uint32_t random_matrix_scale(const struct random_matrix *shard,
                                                       struct quantization quantization, uint32_t output, int group)
{
    /* Uniform values with the variance of the codes would have this amplitude. */
    float codes = quantization.format == FORMAT_FP8 ? 1.5F : quantization.format == FORMAT_MXFP4 ? 5.0F : 7.5F;
    float ideal = shard->amplitude / codes;
    uint32_t bits, first_input = (uint32_t)(group * quantization.group - quantization.offset); /* may wrap around */
    memcpy(&bits, &ideal, sizeof bits);
    uint32_t exponent = (bits + (random_matrix_bits(shard, output, first_input) >> 9)) >> 23;
    if (quantization.scale_type == SCALE_F16)
        return exponent > 112 ? (exponent - 112) << 10 : 1 << 10;
    return exponent << (quantization.scale_type == SCALE_F32 ? 23 : quantization.scale_type == SCALE_BF16 ? 7 : 0);
}
