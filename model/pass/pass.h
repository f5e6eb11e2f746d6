/* The state of a pass, which is one forward, and perhaps backward, run of the model over a batch. This is what the
 * layers and the unembedding share. model/transformer/ sets a pass up and drives it. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/model.h"
#include "model/pass/batch.h"

struct block;
struct layer;

/* Which activations a training pass recomputes during its backward pass, to save memory (PyTorch calls this activation
 * checkpointing). Recomputing gives the same bits as keeping.
 *
 * With 12 layers, {4, 1} keeps the activations of layers 8 to 11, and recomputes each earlier layer from its kept
 * input. {1, 3} keeps the activations of layer 11 alone, and of the other layers only the inputs of 0, 3, 6 and 9. */
struct recomputation {
    int kept_layers;    /* how many of the last layers keep their activations */
    int input_interval; /* of the other layers, one in this many keeps its input */
};

/* A chunk of the batch's outputs, as the device sees it. */
struct chunk_description {
    int first, rows; /* a range of the outputs, padding included */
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
    struct loss_gradient *loss_gradients;
    struct cell *host_cells; /* [cell_count]: where `cells` is downloaded to */

    struct block *blocks;                  /* the output layer's join and head, on the host */
    struct tensor normed, logits, dlogits; /* `logits` has this rank's shard of the vocabulary */
    struct tensor all_logits;         /* of the whole vocabulary, from which the replica's first rank chooses tokens */
    char *shards;                     /* the memory of `logits`; all ranks' end to end, if they are gathered */
    float *partial_sums, *logsumexps; /* see struct logits */
};

struct pass {
    struct model *model;
    const struct batch *batch;

    /* The batch as the device sees it. */
    struct batch_description description;
    struct batch_description window_description; /* the same, but with the pages of layers with a sliding window */
    struct lora_spans spans;
    struct recurrence recurrence;
    const float *rope_frequencies[MAX_BLOCKS]; /* of each block that has RoPE */
    struct tensor ngram_embeddings;            /* see ngram_embeddings.h */

    struct recomputation recomputation;
    bool is_recomputing;          /* the forward pass is over, so a layer that runs forward has run before */
    struct layer *layers;         /* [layers], on the host; model/transformer/ alone looks inside */
    struct tensor final_residual; /* the residual stream after the last layer */
    /* For each block that has RoPE, fp32 [rows][rope size]: the cosines of each row's rotary angles, then the sines. */
    struct tensor angles[MAX_BLOCKS];
    /* The input of the current sublayer, and its output: see model/block_kind.h. Before the first layer, `branch`
     * holds the embeddings. The backward pass reuses it for the gradient of `normed`. */
    struct tensor normed, branch;
    struct selection_mask shared_selections; /* see pass_shared_selection */
    struct unembedding unembedding;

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

/* Allocates a tensor with the type and shape of the residual stream. */
static inline struct tensor pass_alloc_stream(const struct pass *pass, struct bump_allocator *allocator)
{
    return bump_alloc_tensor(allocator, DTYPE_F32, pass->description.rows, config_stream_width(&pass->model->config));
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
    size_t stride = selection_stride(pass->description.max_context), rows = (size_t)pass->description.rows;
    return (struct selection_mask){bump_alloc(allocator, (size_t)count * rows * stride, sizeof(uint32_t)), stride};
}

/* Returns how many shared selection masks the layers [0, end) need. A block that shares its selection sets a mask for
 * its own layer and the following ones. The backward pass may recompute any of those alone, so with a backward pass
 * each mask has memory of its own, which lasts through the pass. */
static inline int pass_shared_selection_count(const struct pass *pass, int end)
{
    const struct model *model = pass->model;
    for (int block = 0; block < model->config.block_count; block++)
        if (model->shard.blocks[block].shares_selection)
            return pass->batch->backward_through_layers ? layer_set_count(&model->config.blocks[block].layers, end) : 1;
    return 0;
}

/* Returns the mask of the last layer up to `layer` that shares its selection. */
static inline struct selection_mask pass_shared_selection(const struct pass *pass, int layer)
{
    struct selection_mask mask = pass->shared_selections;
    size_t earlier = (size_t)pass_shared_selection_count(pass, layer + 1) - 1;
    mask.bits = mask.bits ? mask.bits + earlier * (size_t)pass->description.rows * mask.stride : NULL;
    return mask;
}

/* Makes the pass's `workspace` at least `size` bytes. It is called while the pass is being laid out. */
static inline void pass_need_workspace(struct pass *pass, size_t size)
{
    pass->workspace_size = MAX(pass->workspace_size, size);
}

/* Replaces a tensor with its sum over the ranks of the replica. The tensor must not be a view of some columns. */
static inline void pass_sum_over_replica(const struct pass *pass, struct tensor tensor)
{
    tensors_sum(pass->model->replica, tensor.data, tensor.dtype, (size_t)tensor.rows * tensor.stride);
}
