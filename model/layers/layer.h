/* The blocks that layers are made of, and what they share.
 *
 * A block reads the pass's `normed` stream and contributes to its `branch`: this rank's term of a sum over the replica.
 * Going backward it reads `normed` and `dbranch`, and contributes in the same way to the gradient of `normed`. */
#pragma once

#include "model/layers/attention.h"
#include "model/layers/delta.h"
#include "model/layers/mlp.h"
#include "model/pass/pass.h"

struct layer {
    struct pass *pass;
    struct device *device;
    const struct model_config *config;
    const struct layer_weights *weights; /* NULL while a pass is planned for a model that is not loaded */
    int index, rows;
    struct tensor input, middle;                  /* the residual stream before the layer, and between its halves */
    struct tensor intermediate[PROJECTION_COUNT]; /* the LoRA intermediates of each group, under its first projection */
    struct attention_tensors attention;
    struct delta_tensors delta;
    struct mlp_tensors mlp;
    struct expert_tensors experts;
};

/* `bump_alloc` lays out what the block keeps for the backward pass and what is mere scratch, and tells
 * pass_need_workspace what its operations need, projections apart. The first block of a half sets its result, and a
 * later one adds to it. `dnormed` is left out if nothing needs it. */
struct block_kind {
    void (*allocate)(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch);
    void (*forward)(const struct layer *layer);
    void (*backward)(const struct layer *layer, struct tensor dnormed);
};

extern const struct block_kind attention_block, delta_block, mlp_block, shared_expert_block, experts_block;

/* Returns how much scratch it needs, which may be NULL while sizes are added up. */
size_t layer_allocate(struct layer *layer, struct pass *pass, int index, struct bump_allocator *kept, char *scratch);

/* Sets the layer's input to `residual`, which may be left out, plus the pass's branch; and normalizes it. */
void layer_set_input(const struct layer *layer, struct tensor residual);

/* The same for a layer whose input is already there. */
void layer_normalize_input(const struct layer *layer);

/* After either of those. The layer's output is then its `middle` plus the pass's branch. */
void layer_forward(const struct layer *layer);

/* Takes the pass's `dstream` and `dbranch` from the gradient of the layer's output to that of its input. */
void layer_backward(const struct layer *layer);

/* For the blocks. A projection stands for the whole group that it is the first of: see projection_kinds. */

enum { SET = false, ADD = true };

/* The group as an operation, with its routing if it is the experts'. The caller may fill in more. */
struct linear layer_linear(const struct layer *layer, enum projection first, struct tensor x, struct tensor y);
struct linear_gradients layer_gradients(const struct layer *layer, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx);

void layer_project(const struct layer *layer, enum projection first, struct tensor x, struct tensor y);

/* Both halves of the backward pass. `dx` may be left out. */
void layer_project_backward(const struct layer *layer, enum projection first, struct tensor x, struct tensor dy,
                            bool accumulates, struct tensor dx);

/* Activations with the layer's rows. */
static inline struct tensor layer_alloc_activations(const struct layer *layer, struct bump_allocator *allocator,
                                                    int width)
{
    return bump_alloc_tensor(allocator, layer->device->activations, layer->rows, width);
}
