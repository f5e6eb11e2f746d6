/* What a pass is to compute. All of it is host memory. */
#pragma once

#include "model/lora/adapter.h"

/* Rows of the batch that get their logits together. There is never a whole tokens x vocabulary matrix. */
struct chunk {
    int first, count; /* among the batch's outputs */
};

/* A forest of segments, each tree's together and parents first. The same structure serves training, prefill and
 * decoding. */
struct batch {
    int rows, segment_count;
    const struct segment *segments;    /* their lists of pages are on the host, and `descendants` is not filled in */
    const int32_t *tokens, *positions; /* [rows] */
    const struct adapter *const *adapters; /* [rows]; NULL for the base model */
    bool paged;                            /* the segments have pages, */
    size_t kv_plane_stride;                /* whose planes lie this far apart */

    /* The distinct rows that need logits. Output i has cells [first_cells[i], first_cells[i + 1]). */
    int output_count, chunk_count;
    const int32_t *outputs, *first_cells;
    const struct chunk *chunks;
    const struct cell *cells;
    const struct choice *choices;               /* for each cell; NULL if all the tokens are given */
    const struct loss_gradient *loss_gradients; /* for each cell; NULL unless some chunk is run backward */

    bool backward_layers; /* the layers will be run backward too */

    /* It is to be padded to one of a few shapes, so that a graph can stand for its pass. Every segment then has one
     * row, and there is one chunk. */
    bool replayable;
};
