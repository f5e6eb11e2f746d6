/* The state of a pass, which is one forward, and perhaps backward, run of the model over a batch. This is what the
 * layers and the unembedding share. model/transformer/ sets a pass up and drives it. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/model.h"
#include "model/pass/batch.h"
#include "model/pass/scan_ranges.h"

struct block;
struct layer;

/* Which activations a training pass recomputes during its backward pass, to save memory (PyTorch calls this activation
 * checkpointing). Recomputing gives the same bits as keeping.
 *
 * With 12 layers, {4, 1} keeps the activations of layers 8 to 11, and recomputes each earlier layer from its kept
 * input. {1, 3} keeps the activations of layer 11 alone, and of the other layers only the inputs of 0, 3, 6 and 9. */
struct recomputation {
    int kept_layers;    /* how many of the stage's last layers keep their activations */
    int input_interval; /* of the other layers, one in this many keeps its input */
};

/* A chunk of the batch's outputs, as the device sees it. */
struct chunk_description {
    int first, rows; /* a range of the outputs, padding included */
    int row_chunk;   /* the one that has their rows; the device's list of outputs counts from its first row */
    int cell_count;
    struct lora_spans spans;
};

/* The state of the unembedding: see unembed.h. The lists are the device's copies of those in struct batch, and the
 * tensors hold one chunk at a time. */
struct unembedding {
    struct chunk_description *chunks; /* on the host */
    int output_count, cell_count;     /* padding included */
    const int32_t *outputs, *first_cells;
    struct cell *cells;
    const struct choice *choices;
    const struct row_penalties *penalties;
    struct loss_gradient *loss_gradients;
    struct cell *host_cells; /* [cell_count]: where `cells` is downloaded to */

    struct block *blocks;                  /* the output layer's join and head, on the host */
    struct tensor normed, logits, dlogits; /* `logits` has this rank's shard of the vocabulary */
    struct tensor all_logits;         /* of the whole vocabulary, from which the stage's first rank chooses tokens */
    struct tensor penalized;          /* the same after the batch's penalties, if it has any */
    char *shards;                     /* the memory of `logits`; all ranks' end to end, if they are gathered */
    float *partial_sums, *logsumexps; /* see struct logits */
};

/* A training batch with more rows than its token budget is "chunked": the layers compute one row chunk at a time, so
 * that their workspace does not grow with a datum's length. Any other batch is a single row chunk. To a block and to
 * the device, the current chunk is the batch, except that its sequences may continue from earlier chunks. */
struct row_chunk {
    int index, first_row;
    struct batch_description description;
    struct batch_description window_description; /* the same, but with the pages of layers with a sliding window */
    struct lora_spans spans;
    struct recurrence recurrence;
    struct tensor ngram_embeddings;  /* see ngram_embeddings.h */
    const int32_t *rotary_positions; /* the device's copy of the batch's, or else the description's `positions` */
};

/* The bytes that the layers of a pass need, each in the row chunk where it needs the most. */
struct pass_needs {
    size_t lists, scratch, shared_selections, carried_gradients;
    struct {
        size_t kept, carried;
    } layers[MAX_LAYERS];
};

struct pass {
    struct model *model;
    const struct batch *batch;

    int chunk_rows, chunk_count;               /* the rows include padding, and the last chunk may have fewer */
    struct row_chunk chunk;                    /* the current one */
    struct row_chunk *chunks;                  /* on the host */
    const float *rope_frequencies[MAX_BLOCKS]; /* of each block that has RoPE */
    const int32_t *rope_axes;                  /* see struct rope_angles */
    struct scan_cuts scan_cuts;                /* where recurrent states go from one row chunk to another */

    /* The residual stream of all rows, and its gradient, where they enter and leave the stage. They are fp32. The
     * gradient has no data unless the batch has `backward_through_layers`. */
    struct tensor stream, stream_gradient;

    /* Only model/transformer/ uses these. */
    struct pass_needs needs;
    struct recomputation recomputation;
    struct layer *layers;       /* on the host, by layer; only the stage's are set */
    size_t activations_stride;  /* bytes from one row chunk's activations to the next one's */
    struct tensor spare_stream; /* for one row chunk of a split input, or of the unembedding's gradient */
    char *all_shared_selections;
    struct unembedding unembedding;

    /* A block's `allocate` takes from these what passes between row chunks. It must ask for the same sizes for every
     * chunk, and then gets the same addresses. `carried` is the layer's own memory, and lasts through the pass: it is
     * for keys, values and recurrent states. `carried_gradients` is zeroed before the layer's last chunk runs backward,
     * and lasts until its first has. */
    struct bump_allocator carried, carried_gradients;

    /* The rest is for the current row chunk. */

    bool is_recomputing; /* the forward pass is over, so a layer that runs forward has run before */
    /* For each block that has RoPE, fp32 [rows][rope size]: the cosines of each row's rotary angles, then the sines. */
    struct tensor angles[MAX_BLOCKS];
    /* The input of the current sublayer, and its output: see model/block_kind.h. Before the first layer, `branch`
     * holds the embeddings. The backward pass reuses it for the gradient of `normed`. */
    struct tensor normed, branch;
    struct selection_mask shared_selections; /* see pass_shared_selection */

    /* The workspace of whichever operation is running (see kernels/device.h), as large as any of them needs. */
    void *workspace;
    size_t workspace_size;

    /* For the backward pass. `dresidual` is the gradient of the residual stream in fp32, and `dbranch` is the same
     * gradient in the type of activations, if there is one stream. `dintermediate` is scratch for the gradient of one
     * LoRA intermediate. */
    struct tensor dresidual, dbranch;
    void *dintermediate;
    size_t dintermediate_size;
};

static inline bool pass_is_chunked(const struct pass *pass)
{
    return pass->chunk_count > 1;
}

/* Returns the current row chunk of a tensor that has all the batch's rows. */
static inline struct tensor pass_chunk_of(const struct pass *pass, struct tensor all)
{
    return tensor_rows(all, pass->chunk.first_row, pass->chunk.description.rows);
}

/* Sets `dresidual`, and gives `dbranch` its rows. If activations are fp32, the two are one tensor. */
static inline void pass_set_dresidual(struct pass *pass, struct tensor dresidual)
{
    pass->dresidual = dresidual;
    pass->dbranch =
        pass->model->device->activations == DTYPE_F32 ? dresidual : tensor_rows(pass->dbranch, 0, dresidual.rows);
}

/* Returns the first layer that is not recomputed. */
static inline int pass_first_kept_layer(const struct pass *pass)
{
    return range_end(pass->model->shard.layers) - pass->recomputation.kept_layers;
}

/* Returns whether each rank of the stage saves only its part of a layer's input. The parts are gathered again when the
 * layer is recomputed. */
static inline bool pass_splits_input(const struct pass *pass, int layer)
{
    return pass->batch->backward_through_layers && pass->model->shard.ranks > 1 && layer < pass_first_kept_layer(pass);
}

/* Returns the bytes that this rank saves of a layer's input for each row chunk. */
static inline size_t pass_input_stride(const struct pass *pass, int layer)
{
    struct tensor input = bump_tensor_shape(DTYPE_F32, pass->chunk_rows, config_stream_width(&pass->model->config));
    return tensors_part_stride(tensor_extent(input), pass_splits_input(pass, layer) ? pass->model->shard.ranks : 1);
}

/* Allocates a tensor with the type and shape of the residual stream. */
static inline struct tensor pass_alloc_stream(const struct pass *pass, struct bump_allocator *allocator)
{
    return bump_alloc_tensor(allocator, DTYPE_F32, pass->chunk.description.rows,
                             config_stream_width(&pass->model->config));
}

/* Computes a sum into `stream`. A sum without a branch must be there already. */
static inline void pass_store_residual(const struct pass *pass, struct residual sum, struct tensor stream)
{
    struct device *device = pass->model->device;
    int streams = pass->model->config.streams;
    if (sum.branch.data && streams > 0) /* a norm without an output only adds */
        device->streams.norm(device, &sum, &(struct stream_read){streams, stream});
    else if (sum.branch.data)
        device->rows.norm(device, &(struct norm){sum.stream, sum.branch, stream});
}

/* Allocates `count` selection masks for the batch, end to end, and returns the first. */
static inline struct selection_mask pass_alloc_selections(const struct pass *pass, int count,
                                                          struct bump_allocator *allocator)
{
    size_t stride = selection_stride(pass->chunk.description.max_context), rows = (size_t)pass->chunk.description.rows;
    return (struct selection_mask){bump_alloc(allocator, (size_t)count * rows * stride, sizeof(uint32_t)), stride};
}

/* Returns how many shared selection masks the stage's layers before `end` need. A block that shares its selection sets
 * a mask for its own layer and the following ones. The backward pass may recompute any of those alone, so with a
 * backward pass each mask has memory of its own, which lasts through the pass. */
static inline int pass_shared_selection_count(const struct pass *pass, int end)
{
    const struct model *model = pass->model;
    for (int block = 0; block < model->config.block_count; block++)
        if (model->shard.blocks[block].shares_selection)
            return pass->batch->backward_through_layers ? shard_count_layers(&model->config, &model->shard, block, end)
                                                        : 1;
    return 0;
}

/* Returns the mask of the last layer up to `layer` that shares its selection. */
static inline struct selection_mask pass_shared_selection(const struct pass *pass, int layer)
{
    struct selection_mask mask = pass->shared_selections;
    size_t earlier = (size_t)pass_shared_selection_count(pass, layer + 1) - 1;
    mask.bits = mask.bits ? mask.bits + earlier * (size_t)pass->chunk.description.rows * mask.stride : NULL;
    return mask;
}

/* Makes the pass's `workspace` at least `size` bytes. It is called while the pass is being laid out. */
static inline void pass_need_workspace(struct pass *pass, size_t size)
{
    pass->workspace_size = MAX(pass->workspace_size, size);
}

/* Replaces a tensor with its sum over the ranks of the stage. The tensor must not be a view of some columns. */
static inline void pass_sum_over_stage(const struct pass *pass, struct tensor tensor)
{
    tensors_sum(pass->model->stage, tensor.data, tensor.dtype, (size_t)tensor.rows * tensor.stride);
}
