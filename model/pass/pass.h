/* One batch on its way through the model, and the memory planned for it. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/model.h"
#include "model/pass/batch.h"

struct layer;

/* What a training pass computes again on its way back, to save memory. That gives the same bits as keeping it.
 *
 * With 12 layers, {4, 1} keeps the activations of layers 8 to 11, and computes each earlier layer again from its saved
 * input. {1, 3} keeps those of layer 11 alone, and of the others saves the inputs of layers 0, 3, 6 and 9. */
struct recomputation {
    int kept_layers;    /* how many of the last layers keep their activations */
    int input_interval; /* between the saved inputs of the other layers */
};

/* A chunk of the batch's outputs, as the device sees it. */
struct chunk_description {
    int first, rows; /* among the outputs, padding included */
    int cell_count;
    struct lora_spans spans;
};

/* The output end of the model. The lists are on the device, and the tensors hold one chunk at a time. */
struct unembedding {
    struct chunk_description *chunks; /* on the host */
    int output_count, cell_count;     /* padding included */
    const int32_t *outputs, *first_cells;
    struct cell *cells;
    const struct choice *choices;
    struct loss_gradient *loss_gradients;
    struct cell *fetched; /* on the host: [cell_count] */

    struct tensor normed, intermediate, logits, dlogits;
    struct tensor all_logits; /* for choosing tokens, on the first rank */
    char *shards;             /* every rank's logits, end to end, on their way there */
    float *partial_sums, *logsumexps;
};

struct pass {
    struct model *model;
    const struct batch *batch;

    /* The batch as the device sees it. */
    struct batch_description description;
    struct lora_spans spans;
    struct recurrence recurrence;
    const float *rope_frequencies;

    struct recomputation recomputation;
    bool recomputing; /* the layer that is being run forward is needed for its activations, and not for its output */
    struct layer *layers;
    struct tensor output;         /* the residual stream after the last layer */
    struct tensor angles;         /* fp32 [rows][rope size]: the cosines of each row's rotary angles, then the sines */
    struct tensor normed, branch; /* activations */
    struct unembedding unembedding;

    /* Scratch memory for whichever operation is running. */
    void *workspace;
    size_t workspace_size;

    /* For the backward pass: the gradient of the residual stream in fp32 and as activations, and scratch for that of a
     * LoRA intermediate. */
    struct tensor dstream, dbranch;
    void *dintermediate;
    size_t dintermediate_size;
};

/* A layer's group of projections as an operation on so many rows, with the pass's adapters. Its tensors have their
 * types and shapes, and no data. */
struct linear pass_linear(const struct pass *pass, int layer, enum projection first, int rows);

/* Gives the operation memory for its LoRA intermediate, and the pass what it needs to run it. */
struct tensor pass_alloc_intermediate(struct pass *pass, struct linear op, bool backward,
                                      struct bump_allocator *allocator);

/* While the pass is being laid out. */
static inline void pass_need_workspace(struct pass *pass, size_t size)
{
    pass->workspace_size = MAX(pass->workspace_size, size);
}

/* Replaces a whole tensor with its sum over the replica. */
static inline void pass_sum_over_replica(const struct pass *pass, struct tensor tensor)
{
    tensors_sum(pass->model->replica, tensor.data, tensor.dtype, (size_t)tensor.rows * tensor.stride);
}
