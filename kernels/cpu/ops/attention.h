/* What the two passes of attention share. */
#pragma once

#include "kernels/cpu/ops/matmul.h"

#define QUERY_BLOCK 48 /* queries that meet the keys together */
#define KEY_BLOCK 128  /* positions that meet the queries together; a multiple of KV_PAGE */

/* A head's vectors, one for each position, in one of two layouts. */
enum head_layout {
    HEAD_PANELS, /* [positions / LANES][size][LANES]: for products with queries, which sum over the head */
    HEAD_ROWS,   /* [positions][padded size]: for products with probabilities, which sum over positions */
};

static inline size_t padded_head_size(int size)
{
    return ROUND_UP((size_t)size, LANES);
}

static inline size_t segment_end(const struct segment *segment)
{
    return (size_t)segment->position + (size_t)segment->rows;
}

/* The workspace of a batch is cut by its furthest position, with whole blocks of keys. */
static inline size_t padded_context(const struct batch_description *batch)
{
    return ROUND_UP((size_t)batch->max_context, KEY_BLOCK);
}

/* One head of a row of q, k, the values or the like. */
static inline float *head_at(const struct attention *op, struct tensor tensor, size_t row, size_t head)
{
    return tensor_floats(tensor, row) + head * (size_t)op->heads.size;
}

/* One query head of a row of qkv or of its gradient. Its gate, if it has one, follows it. */
static inline float *query_at(const struct attention *op, struct tensor qkv, size_t row, size_t head)
{
    return tensor_floats(qkv, row) + head * (size_t)attention_query_pitch(op);
}

/* The batch row that holds `position` for a segment without pages. */
static inline size_t row_at(const struct attention *op, const struct segment *segment, size_t position)
{
    while (position < (size_t)segment->position)
        segment = &op->batch->segments[segment->parent];
    return (size_t)segment->first_row + position - (size_t)segment->position;
}

/* The query heads [first, end) that use a key head. */
static inline size_t first_query_head(const struct head_shape *heads, size_t key_head)
{
    return (size_t)heads_first_query(heads, (int)key_head);
}

/* Copies one head of k or v, for positions [0, count) of a segment and its ancestors. */
void attention_gather(const struct attention *op, const struct segment *segment, struct tensor source, size_t head,
                      size_t count, enum head_layout layout, float *to) PER_TARGET(attention_gather);

/* Adds the batch's keys and values to its pages. */
void attention_store(struct device *device, const struct attention *op) PER_TARGET(attention_store);

/* Adds up, in order, the query heads that share each key head. `per_query` is [rows][queries][size], without gaps. */
void attention_sum_groups(struct device *device, const struct head_shape *heads, const float *per_query,
                          struct tensor per_key) PER_TARGET(attention_sum_groups);

size_t attention_backward_floats(const struct head_shape *heads, size_t threads, size_t rows, size_t context)
    PER_TARGET(attention_backward_floats);
void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
    PER_TARGET(attention_backward);

/* Fills in the operations that take each head on its own. */
void heads_install(struct device *device) PER_TARGET(heads_install);
