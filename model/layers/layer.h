/* A transformer layer, and the interface of the blocks that it is made of.
 *
 * A layer has two sublayers: attention or Gated DeltaNet, and then an MLP or experts. Each computes
 *
 *     stream = stream + branch,  where branch = blocks(normed) and normed = rms_norm(stream)
 *
 * A block reads the pass's `normed`, and writes this rank's term of the pass's `branch`, which the layer then sums over
 * the replica. Going backward, a block reads `normed` and `dbranch`, and writes this rank's term of the gradient of
 * `normed`. */
#pragma once

#include "model/layers/attention.h"
#include "model/layers/delta.h"
#include "model/layers/mlp.h"
#include "model/pass/pass.h"

/* One layer's tensors in one pass. Only those of the blocks that the layer has are set. */
struct layer {
    struct pass *pass;
    struct device *device;
    const struct model_config *config;
    const struct layer_weights *weights; /* NULL when a pass is measured for a model that is not loaded */
    int index, rows;
    struct tensor input, middle;                  /* the residual stream before each of the two sublayers */
    struct tensor intermediate[PROJECTION_COUNT]; /* each fused set's LoRA intermediate, by its first projection */
    struct attention_tensors attention;
    struct delta_tensors delta;
    struct mlp_tensors mlp;
    struct expert_tensors experts;
};

/* The functions of one kind of block.
 *
 * `allocate` takes the tensors that the backward pass needs from `kept`, and all others from `scratch`. It also calls
 * pass_need_workspace for its operations other than projections. In `forward` and `backward`, the first block of a
 * sublayer sets the result, and a later block adds to it. `dnormed` has no data if that gradient is not needed. */
struct block_kind {
    void (*allocate)(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch);
    void (*forward)(const struct layer *layer);
    void (*backward)(const struct layer *layer, struct tensor dnormed);
};

extern const struct block_kind attention_block, delta_block, mlp_block, shared_expert_block, experts_block;

/* Initializes layer `index` of a pass, and allocates its tensors except `input`. Returns the bytes that it needs at
 * `scratch`, which may be NULL while sizes are being added up. */
size_t layer_allocate(struct layer *layer, struct pass *pass, int index, struct bump_allocator *kept, char *scratch);

/* Sets the layer's `input` to `residual` plus the pass's `branch`, and the pass's `normed` to the norm of that sum. A
 * `residual` without data counts as zero. */
void layer_set_input(const struct layer *layer, struct tensor residual);

/* Sets the pass's `normed` from an `input` that the layer already has. */
void layer_normalize_input(const struct layer *layer);

/* Runs the layer, after layer_set_input or layer_normalize_input. The layer's output is then its `middle` plus the
 * pass's `branch`: that last addition is left to the next norm, which does both in one kernel. */
void layer_forward(const struct layer *layer);

/* Turns the pass's `dresidual` and `dbranch` from the gradient of the layer's output into the gradient of its input,
 * and adds to the adapters' gradients. */
void layer_backward(const struct layer *layer);

/* The rest of this file is for the blocks. `first` names a fused set of projections: see projection_kinds. */

/* Values for `accumulates`: whether a gradient overwrites `dx` or is added to it. */
enum { SET = false, ADD = true };

/* Returns the operation that projects x to y, with the routing if it is the experts'. The caller may set more
 * fields. */
struct linear layer_linear(const struct layer *layer, enum projection first, struct tensor x, struct tensor y);

/* Returns the gradient tensors for the backward pass of `op`. */
struct linear_gradients layer_gradients(const struct layer *layer, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx);

/* Computes y from x, with LoRA. */
void layer_project(const struct layer *layer, enum projection first, struct tensor x, struct tensor y);

/* Computes `dx` from `dy`, unless `dx` has no data, and adds to the gradients of the LoRA factors. */
void layer_project_backward(const struct layer *layer, enum projection first, struct tensor x, struct tensor dy,
                            bool accumulates, struct tensor dx);

/* Allocates a tensor of activations with a row for each of the batch's rows. */
static inline struct tensor layer_alloc_activations(const struct layer *layer, struct bump_allocator *allocator,
                                                    int width)
{
    return bump_alloc_tensor(allocator, layer->device->activations, layer->rows, width);
}
