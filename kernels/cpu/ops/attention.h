/* The definitions that attention.c (the causal forward pass), the other attention_*.c and heads.c share. */
#pragma once

#include "kernels/cpu/ops/matmul.h"

#define QUERY_BLOCK 48 /* queries whose scores are computed together */
#define KEY_BLOCK 128  /* the maximum number of key positions in one matmul; a multiple of KV_PAGE */

/* The two layouts of one head's keys or values. Each suits one matmul as its operand b. In a page of the KV cache, the
 * keys are in panels and the values in rows. */
enum head_layout {
    HEAD_PANELS, /* [positions / LANES][padded size][LANES]: for matmuls that sum over the head size */
    HEAD_ROWS,   /* [positions][padded size]: for matmuls that sum over the positions */
};

static inline size_t padded_head_size(int size)
{
    return ROUND_UP((size_t)size, LANES);
}

/* Returns the longest context, in whole blocks of keys. */
static inline size_t padded_context(const struct batch_description *batch)
{
    return ROUND_UP((size_t)batch->max_context, KEY_BLOCK);
}

/* Returns one head of one row of a tensor whose heads lie side by side, such as q, k, the values or `out`. */
static inline float *head_at(const struct attention *op, struct tensor tensor, size_t row, size_t head)
{
    return tensor_floats(tensor, row) + head * (size_t)op->heads.size;
}

/* Returns one query head of one row of `qkv`, or of its gradient. The head's gate, if any, follows it. */
static inline float *query_at(const struct attention *op, struct tensor qkv, size_t row, size_t head)
{
    return tensor_floats(qkv, row) + head * (size_t)attention_query_pitch(op);
}

/* Returns the batch row that holds `position` of an unpaged segment's sequence, which may be a row of an ancestor. */
static inline int row_at(const struct attention *op, const struct segment *segment, size_t position)
{
    while (position < (size_t)segment->position)
        segment = &op->batch->segments[segment->parent];
    return segment->first_row + (int)position - segment->position;
}

/* Wraps heads_first_query for indexes of type size_t. */
static inline size_t first_query_head(const struct head_shape *heads, size_t key_head)
{
    return (size_t)heads_first_query(heads, (int)key_head);
}

/* Consecutive rows of one segment. */
struct token_range {
    size_t first_row, first_position, count;
};

/* Returns the start of the first page that the row at `position`, or any later row, can attend to. */
static inline size_t first_visible_page(const struct attention *op, size_t position)
{
    return (size_t)window_start(op->window, (int)position) / KV_PAGE * KV_PAGE;
}

/* Consecutive positions of a sequence. */
struct key_range {
    size_t first, count;
};

/* Returns the next keys in the positions [first, end) that any of the tokens attends to, or none after the last. The
 * range starts at a page, as `first` must, and has at most KEY_BLOCK positions. */
struct key_range attention_next_keys(const struct attention *op, struct token_range tokens, size_t first, size_t end)
    PER_TARGET(attention_next_keys);

static inline void mask_all(float *scores, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store_partial(scores + i, count - i, vec_splat(-INFINITY));
}

/* `scores` are those of one of the tokens for `keys`, which must start at a page. Sets the ones that the token does not
 * attend to to minus infinity. */
void attention_mask(const struct attention *op, struct token_range tokens, size_t token, struct key_range keys,
                    float *scores) PER_TARGET(attention_mask);

/* Copies one head of the keys or the values to `to`, for positions [begin, end) of an unpaged segment's sequence. `to`
 * is the place of the first position of the page that holds `begin`. The copy has zeros before `begin`, and after `end`
 * up to a multiple of LANES positions. */
void attention_gather(const struct attention *op, const struct segment *segment, bool values, size_t head, size_t begin,
                      size_t end, enum head_layout layout, float *to) PER_TARGET(attention_gather);

/* Stores the batch's keys and values in its pages. */
void attention_store(struct device *device, const struct attention *op) PER_TARGET(attention_store);

/* Sets each head of `per_key` to the sum, in order, of the heads of `per_query` that share that key head. `per_query`
 * is [rows][query heads][head size], without padding. */
void attention_sum_groups(struct device *device, const struct head_shape *heads, const float *per_query,
                          struct tensor per_key) PER_TARGET(attention_sum_groups);

/* Returns the size of the backward pass's workspace. */
size_t attention_backward_floats(const struct head_shape *heads, size_t threads, const struct batch_description *batch)
    PER_TARGET(attention_backward_floats);
void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv)
    PER_TARGET(attention_backward);

size_t attention_bidirectional_workspace(const struct device *device, const struct head_shape *heads)
    PER_TARGET(attention_bidirectional_workspace);
void attention_bidirectional(struct device *device, const struct attention *op) PER_TARGET(attention_bidirectional);

/* Fills in the operations of heads.c. */
void heads_install(struct device *device) PER_TARGET(heads_install);
