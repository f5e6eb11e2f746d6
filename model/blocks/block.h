/* One block of one layer in one pass, and the functions with which a kind of block (model/block_kind.h) computes. */
#pragma once

#include "model/block_kind.h"
#include "model/pass/pass.h"

#define MAX_BLOCK_STATE_SIZE 1024

struct block {
    struct pass *pass;
    struct device *device;
    const struct model_config *config;
    const struct block_kind *kind;
    const void *settings;
    const struct block_spec *spec;
    const struct weight *weights; /* by index in the tensor list; without data if the model is not loaded */
    int layer, index;             /* `index` is its place in the config's blocks */
    int rows;
    bool trains;      /* a backward pass will go through the block */
    bool accumulates; /* an earlier block of the sublayer has set the result, so this one adds to it */

    /* Only for a join. `branch` is where the sublayer's blocks put their sum. That is the pass's `branch`, unless
     * `allocate` replaces it with a kept tensor. */
    struct tensor stream, branch;
    const int32_t *stream_rows; /* in the output layer, row i is row stream_rows[i] of the stream; otherwise NULL */

    void *intermediates[MAX_BLOCK_TENSORS]; /* each fused set's LoRA intermediate, by its first projection */

    /* The kind's own structure of tensors, which its `allocate` must initialize. See BLOCK_STATE. */
    _Alignas(void *) char state[MAX_BLOCK_STATE_SIZE];
};

/* Defines the function `name`, which returns a block's `state` as that type, and checks that the type fits. */
#define BLOCK_STATE(type, name)                                                             \
    _Static_assert(sizeof(type) <= MAX_BLOCK_STATE_SIZE, "the block's state is too large"); \
    static type *name(const struct block *block) /* NOLINT(bugprone-macro-parentheses) */   \
    {                                                                                       \
        return (type *)block->state;                                                        \
    }

/* Initializes block `index` of a layer for `rows` rows, and allocates its tensors, except a join's `stream`. */
void block_allocate(struct block *block, struct pass *pass, int layer, int index, int rows, struct bump_allocator *kept,
                    struct bump_allocator *scratch);

static inline struct split block_split(const struct block *block)
{
    return (struct split){block->pass->model->shard.rank, block->pass->model->shard.ranks};
}

/* Returns where the block's planes and recurrent state begin, among those of the whole model. */
struct cache_spec block_cache_start(const struct block *block);

/* Returns where a recurrent block keeps its state, and allocates what it carries between row chunks: a state of
 * `floats` and a gradient of `gradient_floats` for each cut. The offset is that of the block's first state. */
struct recurrent_states block_allocate_states(const struct block *block, size_t floats, size_t gradient_floats);

/* Allocates a tensor of activations with a row for each of the block's rows. */
static inline struct tensor block_alloc_activations(const struct block *block, struct bump_allocator *allocator,
                                                    int width)
{
    return bump_alloc_tensor(allocator, block->device->activations, block->rows, width);
}

/* Allocates a tensor with all the batch's rows from the pass's `carried` or `carried_gradients`, and returns a view of
 * the current row chunk. */
static inline struct tensor block_alloc_all_rows(const struct block *block, struct bump_allocator *allocator,
                                                 enum dtype dtype, int width)
{
    return pass_chunk_of(block->pass, bump_alloc_tensor(allocator, dtype, block->pass->batch->rows, width));
}

/* Returns how many output columns of a projection this rank computes. */
static inline int block_width(const struct block *block, int projection)
{
    return block->spec->tensors[projection].shard.outputs.count;
}

/* Below, `first` is the index in the tensor list of a fused set's first projection. */

int block_fused_width(const struct block *block, int first);

/* Returns one projection's columns of a tensor that is laid out like the output of its fused set. */
struct tensor block_columns(const struct block *block, struct tensor tensor, int projection);

/* Returns the operation that projects x to y, with LoRA. `routing` is for experts, and otherwise NULL. The caller may
 * set more fields. */
struct linear block_linear(const struct block *block, int first, const struct routing *routing, struct tensor x,
                           struct tensor y);

/* Allocates a fused set's LoRA intermediate, and makes the pass's workspace large enough to run it. block_allocate
 * calls this for the dense projections, so a block need call it only for those of experts, which have a `routing`. */
void block_allocate_linear(struct block *block, int first, const struct routing *routing, struct bump_allocator *kept);

/* Values for `accumulates`: whether a gradient overwrites `dx` or is added to it. */
enum { SET = false, ADD = true };

/* Returns the gradient tensors for the backward pass of `op`. */
struct linear_gradients block_gradients(const struct block *block, const struct linear *op, struct tensor dy,
                                        bool accumulates, struct tensor dx);

/* Computes y from x, with LoRA. If y has no data, it computes only what the backward pass needs. */
void block_project(const struct block *block, int first, struct tensor x, struct tensor y);

/* Computes `dx` from `dy`, unless `dx` has no data, and adds to the gradients of the LoRA factors. */
void block_project_backward(const struct block *block, int first, struct tensor x, struct tensor dy, bool accumulates,
                            struct tensor dx);
