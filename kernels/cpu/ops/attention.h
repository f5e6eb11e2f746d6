/* What the two passes of attention share. */
#pragma once

#include "kernels/cpu/ops/product.h"

#define QUERY_BLOCK 48 /* queries that meet the keys together */
#define KEY_BLOCK 128  /* positions that meet the queries together; a multiple of KV_PAGE */

/* A head's vectors, one for each position, in one of two layouts. */
enum head_layout {
    HEAD_PANELS, /* [positions / LANES][size][LANES]: for products with queries, which sum over the head */
    HEAD_ROWS,   /* [positions][padded size]: for products with probabilities, which sum over positions */
};

static inline size_t padded_size(int size)
{
    return ROUND_UP((size_t)size, LANES);
}

static inline size_t segment_end(const struct segment *segment)
{
    return (size_t)segment->position + (size_t)segment->rows;
}

/* The workspace of a batch is cut by its longest segment, with whole blocks of keys. */
static inline size_t padded_context(const struct attention *op)
{
    size_t context = 0;
    for (int i = 0; i < op->segment_count; i++)
        context = MAX(context, segment_end(&op->segments[i]));
    return ROUND_UP(context, KEY_BLOCK);
}

/* The batch row that holds `position` for a segment without pages. */
static inline size_t row_at(const struct attention *op, const struct segment *segment, size_t position)
{
    while (position < (size_t)segment->position)
        segment = &op->segments[segment->parent];
    return (size_t)segment->first_row + position - (size_t)segment->position;
}

/* The query heads [first, end) that use a key head. */
static inline size_t first_query_head(const struct head_shape *heads, size_t key_head)
{
    return (size_t)MIN(MAX((int)key_head * heads->group - heads->group_offset, 0), heads->queries);
}

/* Copies one head of k or v, for positions [0, count) of a segment and its ancestors. */
void attention_collect(const struct attention *op, const struct segment *segment, const float *source, size_t head,
                       size_t count, enum head_layout layout, float *to) PER_TARGET(attention_collect);

/* Adds up, in order, the query heads that share each key head. */
void attention_sum_groups(struct device *device, const struct head_shape *heads, size_t rows, const float *per_query,
                          float *per_key) PER_TARGET(attention_sum_groups);

size_t attention_backward_floats(const struct head_shape *heads, size_t threads, size_t rows, size_t context)
    PER_TARGET(attention_backward_floats);
void attention_backward(struct device *device, const struct attention *op, const float *dout, float *dq, float *dk,
                        float *dv) PER_TARGET(attention_backward);
