/* The description of a batch: the lists that a pass uploads once, and that all its operations refer to.
 *
 * Every pointer here is to device memory. An operation may choose its kernels, their grids and their arguments only by
 * the numbers and pointers in these structures, never by what the lists hold. That is what lets a recorded step of
 * decoding be replayed for another batch. To make more batches alike, rows, segments and spans may be padded: a padding
 * row belongs to no segment or span, and its activations are undefined; a padding segment or span has no rows, and
 * comes after the others, with `first_row` at their end. */
#pragma once

#include "kernels/tensor.h"

/* A run of tokens that attends to the positions before it and, causally, to itself. The earlier positions come from
 * the KV cache if there are pages, and otherwise from the parent, which may go on past the point where this one starts.
 * Segments lie end to end in the batch, each tree's together, and a segment's descendants follow it directly. */
struct segment {
    int first_row, rows;
    int position;       /* of its first token */
    int parent;         /* an earlier segment of the batch, or -1 */
    int descendants;    /* how many segments have it as an ancestor */
    void *const *pages; /* in a paged batch: the address of a page for every KV_PAGE positions up to its end */
    float *state;       /* in a paged batch of a recurrent model: the sequence's states, all layers' end to end */
};

struct batch_description {
    int rows, segment_count;
    const int32_t *tokens, *positions; /* [rows] */
    const int32_t *row_segments;       /* [rows]: the index of each row's segment, or -1 for padding */
    const struct segment *segments;
    bool paged;                /* every segment has pages and none has a parent; otherwise none has pages */
    int max_segment_rows;      /* no segment has more rows */
    int max_context;           /* no segment reaches further: position + rows is at most this */
    size_t attended_positions; /* position + rows, summed over the segments; only for counting the bytes that attention
                                  reads */
};

/* One LoRA factor: [rank][width], with `stride` items from one row to the next. It need not be aligned. */
struct factor {
    const void *values; /* in the device's type of activations */
    float *gradient;    /* in the same layout; NULL if the adapter is not being trained */
    size_t stride;
    size_t expert_stride; /* items to the next expert's, or 0 if all share this one */
};

/* An adapter's factors for one projection, as wide as its inputs and its outputs. Their values are NULL if the adapter
 * leaves that projection alone. */
struct lora {
    struct factor a, b;
};

/* Consecutive rows that share an adapter. */
struct lora_span {
    int first_row, rows, rank;
    float scale;
    const struct lora *loras; /* the adapter's table, which has an entry for every projection of the model */
};

/* In order of rows. Rows between them have no adapter. In a backward pass no two have the same adapter. */
struct lora_spans {
    const struct lora_span *each;
    int count;
    int rank; /* a multiple of ROW_ALIGNMENT that no span's exceeds, or 0 without spans */
};
