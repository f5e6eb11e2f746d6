/* Runs the blocks of one layer, sublayer by sublayer: see model/block_kind.h. */
#pragma once

#include "model/blocks/block.h"

/* Where a layer's blocks allocate: see `allocate` in model/block_kind.h. */
struct layer_memory {
    char *kept, *scratch, *carried, *carried_gradients;
};

struct layer {
    struct block *blocks; /* the first is a join, whose `stream` is the layer's input */
    int count;
    struct layer_memory memory; /* for the first row chunk */
    char *input;                /* what is saved of its input, for one row chunk after another: see pass_input_stride */
};

/* Returns how many blocks a layer has. */
int layer_block_count(const struct model_config *config, int index);

/* Initializes the blocks of layer `index`, and allocates their tensors except the layer's input. Returns the bytes that
 * they need at `scratch`. While sizes are only being added up, `blocks` and `scratch` may be NULL. */
size_t layer_allocate(struct block *blocks, struct pass *pass, int index, struct bump_allocator *kept, char *scratch);

/* Starts a layer: sets its input to `input`, and the pass's `normed` from that. Without a branch, `input` is ignored,
 * and the layer must already have its input. */
void layer_start(const struct layer *layer, struct residual input);

/* Runs a layer that has been started. If its output is not needed, it computes only what the backward pass does need.
 */
void layer_forward(const struct layer *layer, bool needs_output);

/* Returns the layer's output after layer_forward. `next_stream` is where that is to be stored. */
struct residual layer_output(const struct layer *layer, struct tensor next_stream);

/* Turns the pass's `dresidual` and `dbranch` from the gradient of the layer's output into the gradient of its input,
 * and adds to the adapters' gradients. */
void layer_backward(const struct layer *layer);
