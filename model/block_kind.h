/* A kind of block, such as attention or an MLP. Each kind is one file in model/blocks/, which has its settings and
 * their parser, its tensor list, what it caches, and its forward and backward functions.
 *
 * A layer's blocks form sublayers. A sublayer starts with a "join", a block that connects the others to the residual
 * stream. With the usual join (blocks/norm.h), a sublayer computes
 *
 *     stream = stream + branch,  where branch = the sum of its blocks' outputs for normed = rms_norm(stream)
 *
 * Under tensor parallelism, each rank holds the whole stream. A block computes this rank's term of the branch, and the
 * layer sums the terms over the stage. Going backward, a block computes this rank's term of the gradient of
 * `normed`. */
#pragma once

#include "model/setting.h"
#include "model/shard.h"

struct block; /* one block of one layer in one pass: see blocks/block.h */
struct bump_allocator;

/* Each backward function mirrors the forward function of the same name. A `struct residual` (kernels/ops/streams.h) is
 * the stream as a sum that is yet to be computed. */
struct join_ops {
    /* Computes `normed`, the input of the sublayer's other blocks, from the join's `stream`. If `input` has a branch,
     * it first sets that stream to their sum. */
    void (*read)(const struct block *join, struct residual input, struct tensor normed);

    /* Returns the sublayer's output, given the sum of the blocks' outputs in the join's `branch`. If the result has no
     * branch, its stream must be `next_stream`, which may alias the join's. */
    struct residual (*write)(const struct block *join, struct tensor next_stream);

    /* Returns the gradient of the join's `branch`, given the pass's `dresidual` and `dbranch`. It follows a `read`. */
    struct tensor (*write_backward)(const struct block *join);

    /* Turns the pass's `dresidual` and `dbranch` into the gradient of the join's `stream`. */
    void (*read_backward)(const struct block *join, struct tensor dnormed);

    /* Takes the place of the `read` before a backward pass, if the join has kept a part of that work. It may be NULL.
     */
    void (*reread)(const struct block *join, struct tensor normed);
};

struct block_kind {
    const char *name; /* part of a model's fingerprint */

    /* Its tensors are numbered from here, for the fingerprint and for the seeds of LoRA factors. So the number must not
     * change, and new tensors go at the end of the list. A new kind takes an unused multiple of 32. */
    int first_tensor_id;

    const struct setting *settings; /* the fields of its structure of settings */

    /* Fills in `out`, which is zeroed, for one rank. */
    void (*describe)(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out);

    /* Fails, naming the setting, if the device cannot compute the block. NULL if every device can. */
    bool (*check_device)(const void *settings, const struct device *device, struct error *err);

    /* Allocates the tensors that the backward pass needs from `kept`, and all others from `scratch`. It also calls
     * pass_need_workspace for its operations other than projections. It may be NULL.
     *
     * In a chunked pass it is called again whenever the block turns to a row chunk. What goes from one chunk to another
     * comes from the pass's `carried` and `carried_gradients`. */
    void (*allocate)(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch);

    /* Both read the pass's `normed`. They set their result, or add to it if the block `accumulates`. `y` has no data if
     * only the kept tensors are needed, and `dx` has none if that gradient is not needed. `backward` also adds to the
     * gradients of the LoRA factors, and must not change `dy`. */
    void (*forward)(const struct block *block, struct tensor y);
    void (*backward)(const struct block *block, struct tensor dy, struct tensor dx);

    const struct join_ops *join; /* a join has this in place of `forward` and `backward` */
};

extern const struct block_kind *const block_kinds[];

static inline const struct block_kind *block_kind_of(const struct model_config *config, int block)
{
    return block_kinds[config->blocks[block].kind];
}
