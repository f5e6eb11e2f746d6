/* A batch is the input of a pass: its tokens, and what is wanted of their logits. All of it is in host memory.
 *
 * Each token is one row of the activations. An output is a row whose logits are needed, and a cell is one token whose
 * logprob is wanted from an output's logits. */
#pragma once

#include "base/memory.h"
#include "model/block_kind.h"
#include "model/input.h"
#include "model/lora/adapter.h"

/* Consecutive outputs whose logits are computed together. Working in chunks avoids ever holding a whole tokens x
 * vocabulary matrix. Their rows are all in one row chunk. */
struct output_chunk {
    int first, count; /* indexes into the batch's `outputs` */
};

/* The tokens that come before a segment, the latest first, as far as its sequence goes back. */
struct preceding_tokens {
    int32_t back[MAX_NGRAM_SIZE - 1];
};

/* Consecutive rows that hold consecutive tokens of one image. */
struct image_rows {
    int first_row, rows;
    int first_token; /* within the image */
    const struct image *image;
    uint64_t tenant;           /* a handle of the one whose image it is */
    struct encoding *encoding; /* NULL on all ranks but one: see model/vision/encodings.h */
};

/* The rows are divided into segments, which form prefix trees: see struct segment. A tree's segments are consecutive,
 * with parents first. The same structure serves training, prefill and decoding. */
struct batch {
    int rows, segment_count;
    int chunk_rows;                 /* the layers compute this many rows at a time; 0 for all: see struct row_chunk */
    const struct segment *segments; /* `pages` points to host memory, and `descendants` is not filled in */
    const int32_t *tokens, *positions;     /* [rows] */
    const struct adapter *const *adapters; /* [rows]; NULL for the base model */
    bool paged;                            /* the segments have pages in the KV cache */
    size_t kv_plane_stride;                /* if paged: see struct kv_layout */

    /* If paged, and some layers have a sliding window: their own page table for each segment, and their stride. */
    void *const *const *window_pages;
    size_t window_plane_stride;

    const struct preceding_tokens *preceding_tokens; /* if paged: [segment_count] */

    int image_count;
    struct image_rows *images; /* in the order of their rows */

    /* [rows][ROPE_AXES]: see input_rotary_position. It is NULL if no sequence has images, and RoPE then uses
     * `positions`. A sequence without images gets the same bits either way. */
    const int32_t *rotary_positions;

    /* `outputs` lists the distinct rows that need logits. Output i has cells [first_cells[i], first_cells[i + 1]). */
    int output_count, output_chunk_count;
    const int32_t *outputs, *first_cells;
    const struct output_chunk *output_chunks;
    const struct cell *cells;
    const struct choice *choices;               /* how to choose each cell's token; NULL if all are given */
    const struct row_penalties *penalties;      /* for each output; NULL if none has any. Only a paged batch may. */
    const struct loss_gradient *loss_gradients; /* for each cell; NULL unless some chunk is run backward */

    bool backward_through_layers; /* the backward pass goes through the layers, and not only the unembedding */

    /* The pass pads the batch to one of a few shapes, so that a graph that was recorded for another batch can be
     * launched for it. Such a batch must have one row in every segment, one chunk, and no row of an image. */
    bool padded_for_graph;
};

/* Returns the index of the first segment that has the row, or that starts at or after it. */
static inline int batch_segment_from(const struct batch *batch, int row)
{
    int first = 0;
    for (int end = batch->segment_count; first < end;) {
        int middle = first + (end - first) / 2;
        const struct segment *segment = &batch->segments[middle];
        if (segment->first_row + MAX(segment->rows, 1) <= row)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

/* Appends to `out` the images among `count` positions of an input, from `position` on, that have the rows from `row`
 * on. Returns how many it has appended. It also sets those rows of `rotary_positions`. */
static inline int batch_add_images(struct input_images images, uint64_t tenant, int position, int count, int row,
                                   struct image_rows *out, int32_t *rotary_positions)
{
    for (int i = 0; i < count; i++)
        input_rotary_position(images, position + i, rotary_positions + (size_t)(row + i) * ROPE_AXES);
    int added = 0;
    for (int i = input_images_from(images, position); i < images.count; i++) {
        const struct input_image *placed = &images.each[i];
        int first = MAX(placed->position, position), end = MIN(input_image_end(placed), position + count);
        if (first >= end)
            break;
        out[added++] =
            (struct image_rows){row + first - position, end - first, first - placed->position, &placed->image, tenant};
    }
    return added;
}

/* Widens a description's bounds to include one more segment. */
static inline void batch_description_include(struct batch_description *description, const struct segment *segment)
{
    description->max_segment_rows = MAX(description->max_segment_rows, segment->rows);
    description->max_context = MAX(description->max_context, segment->position + segment->rows);
    description->attended_positions += (size_t)segment->position + (size_t)segment->rows;
}

/* Counts the `descendants` of some segments, which must start at zero, and maps their rows to them. */
static inline void segments_index(struct segment *segments, int count, int32_t *row_segments)
{
    for (int i = count - 1; i >= 0; i--) {
        if (segments[i].parent >= 0 && segments[i].parent < count)
            segments[segments[i].parent].descendants += 1 + segments[i].descendants;
        for (int row = 0; row < segments[i].rows; row++)
            row_segments[segments[i].first_row + row] = i;
    }
}

/* Returns the `chunk_rows` that cuts `rows` into the fewest equal chunks within a token budget. */
static inline int batch_chunk_rows(int rows, int token_budget)
{
    return CEIL_DIV(rows, CEIL_DIV(rows, token_budget));
}
