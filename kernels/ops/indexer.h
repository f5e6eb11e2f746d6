/* The indexer of sparse attention, which selects the positions that each row attends to. It is frozen, and a selection
 * has no gradient, so there is no backward pass.
 *
 * A sequence is cut into "groups" of consecutive positions. Each complete group has one key, and a row gives it
 *
 *     score = the sum over the row's query heads of weight * relu(query . key)
 *
 * The row selects the positions of its best groups, and those of its own group if that is not complete yet. GLM-5.3 has
 * groups of one position, and Qwen4 of four. Both multiply the scores by a positive constant, which is left out. */
#pragma once

#include "kernels/ops/attention.h"

#define MAX_INDEX_HEADS 128
#define MAX_INDEX_HEAD_SIZE 256

struct indexer_shape {
    int heads, size; /* of the queries; a key has the same size */
    int group;       /* positions in a group */
    int budget;      /* the most groups that a row selects */
};

/* The arguments of one layer's indexer. Its tensors have one row for each row of the batch. */
struct indexer {
    struct indexer_shape shape;
    const struct batch_description *batch;

    /* Only in a paged batch. A page has a key for each of its positions, and a plane holds `keys_per_plane` of them. */
    struct kv_layout cache;
    int keys_per_plane;

    /* The projections' outputs, as activations, which `prepare` overwrites. The heads of q lie side by side. Without a
     * q, `prepare` only stores the keys, for later batches. In a row chunk, k is a view with the context's rows before
     * it. */
    struct tensor q, k;
    struct tensor weights; /* fp32 [rows][heads]; all ones if omitted */

    const float *query_norm; /* [size]: the weights of the queries' RMS norm, or NULL for no norm */
    const float *key_norm;   /* [size]: the weights of the keys' norm */
    const float *key_bias;   /* [size]: if it is not NULL, the keys' norm is a LayerNorm, and otherwise an RMS norm */
    float epsilon;

    /* As in struct attention. A group's first position may have no row in the batch, so the keys' angles are computed
     * from the same `frequencies` and `amplitude` that `rope_angles` was given. */
    struct tensor angles;
    const float *frequencies;
    float amplitude;
    bool interleaved; /* RoPE rotates the pairs (2i, 2i + 1) */
};

/* Returns how many keys fit in a plane of this width: see kv_plane_size. */
static inline int indexer_keys_per_plane(int size, int plane_width)
{
    return (int)(kv_plane_size(DTYPE_F32, plane_width) / sizeof(float) / tensor_stride(size));
}

/* Returns how many groups are complete at a position. */
static inline HOST_DEVICE int indexer_groups_at(struct indexer_shape shape, int position)
{
    return (position + 1) / shape.group;
}

static inline HOST_DEVICE void *indexer_row_of_k(const struct indexer *op, const struct segment *segment, int position)
{
    ptrdiff_t row = segment->first_row + position - segment->position;
    return (char *)op->k.data + row * (ptrdiff_t)(op->k.stride * dtype_size(op->k.dtype));
}

/* Returns where the key of a position of a segment's sequence is after `prepare`: in a page, or else in a row of k.
 *
 * The last position of a group holds the group's key, and the others hold their own projected keys, from which that is
 * computed. What a position holds thus depends on no later token, so a group may straddle a fork, a step or a page. */
static inline HOST_DEVICE void *indexer_key(const struct indexer *op, const struct batch_description *batch,
                                            int segment, int position)
{
    const struct segment *holder = &batch->segments[segment];
    if (batch->paged) {
        int slot = position % KV_PAGE;
        return (char *)holder->pages[position / KV_PAGE] +
               (size_t)(op->cache.first_plane + slot / op->keys_per_plane) * op->cache.plane_stride +
               (size_t)(slot % op->keys_per_plane) * tensor_stride(op->shape.size) * dtype_size(op->k.dtype);
    }
    while (position < holder->position)
        holder = &batch->segments[holder->parent];
    return indexer_row_of_k(op, holder, position);
}

/* Returns where `prepare` finds the projected key of a position. */
static inline HOST_DEVICE const void *
indexer_projected_key(const struct indexer *op, const struct batch_description *batch, int segment, int position)
{
    return position < batch->segments[segment].position ? indexer_key(op, batch, segment, position)
                                                        : indexer_row_of_k(op, &batch->segments[segment], position);
}

/* The rows [first, end) of one segment. There are none if `first` is not below `end`. */
struct indexer_rows {
    int segment, first, end;
};

/* Of the rows [row, end) that are in the same segment as `row`, returns those that need a score for `first_group`. The
 * result ends where the next segment begins. */
static inline HOST_DEVICE struct indexer_rows
indexer_rows_at(struct indexer_shape shape, const struct batch_description *batch, int row, int end, int first_group)
{
    struct indexer_rows rows = {batch->row_segments[row], end, end};
    if (rows.segment < 0)
        return rows;
    const struct segment *segment = &batch->segments[rows.segment];
    int min_groups = 1 + (first_group > shape.budget ? first_group : shape.budget);
    int first = segment->first_row + min_groups * shape.group - 1 - segment->position;
    rows.first = first > row ? first : row;
    rows.end = segment->first_row + segment->rows < end ? segment->first_row + segment->rows : end;
    return rows;
}

/* After `prepare`, the caller calls `score` and `select` for one chunk of rows after another. Row i of `scores` belongs
 * to row first_row + i of the batch. It is fp32, with a column for each complete group of the longest context. */
struct indexer_ops {
    /* Applies the norm and RoPE to the queries. A group's key is the mean of its positions' projected keys, normalized,
     * and rotated for the group's first position. In a paged batch, it also stores the keys in the pages. */
    void (*prepare)(struct device *device, const struct indexer *op);

    /* Sets the scores of each row's complete groups, except in a row whose budget covers them all. */
    void (*score)(struct device *device, const struct indexer *op, int first_row, struct tensor scores);

    /* Sets the chunk's rows of the batch's mask. Of groups with equal scores, the earlier is better. */
    void (*select)(struct device *device, const struct indexer *op, int first_row, struct tensor scores,
                   struct selection_mask mask);
};
