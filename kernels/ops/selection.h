/* Sparse attention: each row attends only to the positions that an indexer has selected for it. */
#pragma once

#include "kernels/tensor.h"

/* A bit for each row of a batch and each position of its sequence. A row's bits beyond its own position are undefined,
 * and so are those of a padding row. Every other row has at least one position selected. */
struct selection_mask {
    uint32_t *bits; /* [rows][stride]; NULL if every row attends to all its visible positions */
    size_t stride;  /* words from one row to the next */
};

/* Returns the stride for sequences of up to `max_context` positions. A row starts at a multiple of 16 bytes. */
static inline size_t selection_stride(int max_context)
{
    return ((size_t)max_context + 127) / 128 * 4;
}

static inline HOST_DEVICE bool selection_has(struct selection_mask mask, int row, int position)
{
    return mask.bits[(size_t)row * mask.stride + (size_t)position / 32] >> position % 32 & 1;
}
