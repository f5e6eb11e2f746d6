/* The layout of the workspace of a scan's backward pass (scan_backward.cuh), which the kernels share with
 * kernels/cuda/planning.c. */
#pragma once

#include "base/memory.h"
#include "kernels/cuda/planning.h"

/* The kernels are compiled for two key sizes, this one and GPU_MAX_STATE_SIZE. Other sizes are padded with zeros. */
#define SMALL_KEY_SIZE 32

/* S and G are stored transposed, in blocks of this many value columns. */
#define BLOCK_V 32

#define INTRA_CHUNK_BYTES (2 * sizeof(uint16_t) * SCAN_CHUNK * SCAN_CHUNK + 4 * sizeof(float) * SCAN_CHUNK)

static inline int padded_key_size(struct scan_shape shape)
{
    return shape.heads.size <= SMALL_KEY_SIZE ? SMALL_KEY_SIZE : GPU_MAX_STATE_SIZE;
}

static inline HOST_DEVICE int v_block_count(struct scan_shape shape)
{
    return CEIL_DIV(shape.value_size, BLOCK_V);
}

/* Returns the number of elements in all the heads' states, padded to whole state blocks. */
static inline size_t padded_state_elements(struct scan_shape shape)
{
    return (size_t)shape.heads.queries * (size_t)(v_block_count(shape) * BLOCK_V * padded_key_size(shape));
}

/* A short chunk needs as much workspace as a full one. A batch with many short chunks is therefore processed a few key
 * heads at a time, so that it needs at most about twice the workspace of one long sequence with as many rows. */
static inline int key_heads_at_once(const struct scan *op)
{
    int64_t keys = op->shape.heads.keys, allowed_chunks = 2 * (int64_t)CEIL_DIV(op->v.rows, SCAN_CHUNK);
    return (int)MAX(MIN(keys * allowed_chunks / MAX(op->recurrence.chunk_count, 1), keys), 1);
}

/* Where the arrays of scan_backward_params start that follow `intra`, and where the last one ends, in bytes. */
struct scan_backward_layout {
    size_t states, dstates, branch_states, size;
};

static inline struct scan_backward_layout scan_backward_layout_of(const struct recurrence *recurrence,
                                                                  struct scan_shape shape)
{
    size_t chunks = (size_t)recurrence->chunk_count, elements = padded_state_elements(shape);
    size_t branches = (size_t)recurrence->branch_count;
    size_t intra = chunks * (size_t)shape.heads.queries * INTRA_CHUNK_BYTES,
           states = chunks * elements * sizeof(uint16_t);
    struct scan_backward_layout layout = {intra, intra + states, intra + 2 * states,
                                          intra + 2 * states + branches * elements * sizeof(float)};
    return layout;
}
