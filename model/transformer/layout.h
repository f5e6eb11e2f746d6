/* Lays out the tensors of a pass in memory, for a given amount of recomputation.
 *
 * A pipeline stage runs several passes forward before it runs the first of them backward. So what a pass needs falls
 * into two parts: what it saves from its forward pass for its backward pass, and scratch that all passes share. */
#pragma once

#include "model/pass/pass.h"

/* The memory that a pass takes besides its `stream` and `stream_gradient`, in bytes. */
struct layout_size {
    size_t scratch, saved;
    size_t activations, carried, inputs; /* how much of `saved` holds these of the layers */
    size_t host;
};

struct layout_memory {
    char *scratch, *saved, *host;
};

/* Finds what the pass's layers need, which does not depend on its recomputation. It comes before the other functions.
 *
 * Each row chunk before `first_chunk` is taken to need as much as that one. That is a quick estimate, and a pass that
 * will be placed must be measured from chunk 0. */
void layout_measure(struct pass *pass, int first_chunk);

struct layout_size layout_size(struct pass *pass);

/* Places the pass's tensors, uploads the batch's description, and selects the first row chunk for all layers. */
void layout_place(struct pass *pass, struct layout_memory memory);

/* Makes a row chunk the pass's current one, and points the blocks of some of the stage's layers at its tensors. */
void layout_select(struct pass *pass, int chunk, struct range layers);
