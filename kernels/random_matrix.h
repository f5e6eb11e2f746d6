/* Weights that are computed instead of read. An item depends on its place in the whole tensor and on nothing else, so
 * every device and every slice has the same ones. scripts/gpu/weights.py has the same formula for PyTorch. */
#pragma once

#include "kernels/dtype.h"

/* Part of a tensor whose items are uniform between centre - amplitude and centre + amplitude. */
struct random_matrix {
    uint32_t seed;
    uint32_t first_row, first_column; /* of this part, in the whole tensor */
    float centre, amplitude;
};

/* The factors are below 2^31, so that a language with only signed 64-bit integers can do the same. */
static inline ON_DEVICE uint32_t random_matrix_hash(uint32_t bits)
{
    bits = (bits ^ bits >> 16) * 0x21f0aaad;
    bits = (bits ^ bits >> 15) * 0x735a2d97;
    return bits ^ bits >> 15;
}

/* Returns the bits of a bf16 number. The row and the column count from the start of the part. */
static inline ON_DEVICE uint16_t random_matrix_item(const struct random_matrix *part, uint32_t row, uint32_t column)
{
    uint32_t row_seed = random_matrix_hash(part->seed + part->first_row + row);
    uint32_t bits = random_matrix_hash(row_seed + part->first_column + column);
    float value = ((float)(bits >> 8) * 0x1p-23F - 1) * part->amplitude + part->centre;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); /* to the nearest, and of two the even one */
}
