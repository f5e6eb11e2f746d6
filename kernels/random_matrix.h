/* Random weights, for running a model without reading its weight files. An element depends only on the seed and on its
 * row and column in the whole tensor, so every device and every way of sharding gives the same weights.
 * scripts/gpu/weights.py has the same formula for PyTorch. */
#pragma once

#include "kernels/dtype.h"

/* A shard of a tensor whose elements are uniformly distributed between centre - amplitude and centre + amplitude. */
struct random_matrix {
    uint32_t seed;
    uint32_t first_row, first_column; /* where the shard starts in the whole tensor */
    float centre, amplitude;
};

/* The multipliers are below 2^31, so that PyTorch can compute the same hash in signed 64-bit integers. */
static inline HOST_DEVICE uint32_t random_matrix_hash(uint32_t bits)
{
    bits = (bits ^ bits >> 16) * 0x21f0aaad;
    bits = (bits ^ bits >> 15) * 0x735a2d97;
    return bits ^ bits >> 15;
}

/* Returns the bf16 bits of one element. `row` and `column` count from the start of the shard. */
static inline HOST_DEVICE uint16_t random_matrix_element(const struct random_matrix *shard, uint32_t row,
                                                         uint32_t column)
{
    uint32_t row_seed = random_matrix_hash(shard->seed + shard->first_row + row);
    uint32_t bits = random_matrix_hash(row_seed + shard->first_column + column);
    float value = ((float)(bits >> 8) * 0x1p-23F - 1) * shard->amplitude + shard->centre;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); /* rounds to nearest, ties to even */
}
