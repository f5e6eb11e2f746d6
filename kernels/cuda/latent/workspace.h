/* The limits of latent attention and the sizes in its workspace, which the kernels share with kernels/cuda/planning.c.
 */
#pragma once

#include "kernels/cuda/attention/workspace.h"
#include "kernels/latent_tiles.h"

/* The largest latent and rotary key. */
#define MAX_LATENT 512
#define MAX_ROPE LATENT_PLANE_WIDTH

#define TILE_QUERIES BLOCK_N /* so that queries are loaded like keys */
#define MAX_CHUNK_BYTES (256 * MIB)

/* How many bytes each row of a chunk takes of the parts of the workspace, which lie in this order. */
struct row_bytes {
    size_t absorbed, acc, list, states, count;
};

static inline int max_keys(const struct latent_attention *op)
{
    return op->max_selected > 0 ? MIN(op->max_selected, op->batch->max_context) : op->batch->max_context;
}

static inline struct row_bytes row_bytes_of(const struct latent_attention *op, int splits)
{
    size_t results = splits > 1 ? (size_t)splits * op->shape.heads : 0;
    size_t listed = op->max_selected > 0 ? ROUND_UP(max_keys(op), BLOCK_N) : 0;
    struct row_bytes bytes = {latent_absorbed_bytes(&op->shape, DTYPE_BF16),
                              results * tensor_stride(op->shape.latent) * sizeof(float), listed * sizeof(char *),
                              results * SOFTMAX_STATE_BYTES, sizeof(int)};
    return bytes;
}

static inline size_t total_of(struct row_bytes bytes)
{
    return bytes.absorbed + bytes.acc + bytes.list + bytes.states + bytes.count;
}

/* Returns the most rows for which the splits run side by side, since their tiles alone would leave the GPU idle. */
static inline int max_split_rows(const struct device *device, const struct latent_attention *op)
{
    return op->batch->paged ? MAX(2 * device->threads, 32) / CEIL_DIV(op->shape.heads, TILE_QUERIES) : 0;
}

/* A chunk needs no more rows than give each SM many tiles. */
static inline int max_chunk_rows(const struct device *device)
{
    return ROUND_UP(32 * device->threads, 128);
}

static inline size_t workspace_for(const struct latent_attention *op, int rows, int splits)
{
    size_t per_row = total_of(row_bytes_of(op, splits));
    return MIN(rows * per_row, MAX(MAX_CHUNK_BYTES, per_row));
}
