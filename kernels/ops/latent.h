/* Multi-head latent attention (MLA), as in DeepSeek-V3.
 *
 * Each token has one "latent" c and one rotary key r, which all heads share, and which are all that the KV cache holds.
 * Head h has two frozen matrices K and V. Its key is c K followed by r, and its value is c V'. That is the "expanded"
 * form. The "absorbed" form moves the matrices to the query's side, so that all heads attend to the latents themselves:
 *
 *     scores = scale * ((q_key K') c' + q_rope r')          out = (softmax(scores) c) V'
 *
 * The two forms round differently, so every forward pass is absorbed. The backward pass (kernels/latent_backward.h) is
 * expanded, which takes fewer multiply-adds. */
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/ops/linear.h"

/* The heads that one device computes, and the sizes in elements, with their names in config.json. */
struct latent_shape {
    int heads;
    int latent; /* kv_lora_rank */
    int rope;   /* qk_rope_head_dim */
    int key;    /* qk_nope_head_dim: the part of a query or key that RoPE leaves alone */
    int value;  /* v_head_dim */
};

/* In the KV cache, the latent and the rotary key are each cut into planes of this many elements. */
#define LATENT_PLANE_WIDTH 64

static inline int latent_planes(int size)
{
    return (size + LATENT_PLANE_WIDTH - 1) / LATENT_PLANE_WIDTH;
}

/* The arguments of one layer's latent attention. Each tensor is activations, with a row for each row of the batch. */
struct latent_attention {
    struct latent_shape shape;
    const struct batch_description *batch;
    struct kv_layout cache; /* used only in a paged batch */

    struct tensor q;          /* each head's `key` elements and then its `rope` elements; rotated in place */
    struct tensor compressed; /* the latent before its norm, and then the rotary key before RoPE */
    const float *latent_norm; /* [latent]: the weights of the latent's RMS norm */
    float epsilon;

    /* `compressed` after the norm and RoPE; not used in a paged batch. Only a row chunk has `dkeys`, which is fp32 and
     * holds the gradient from the later chunks. Both are then views, with the context's rows before them. */
    struct tensor keys, dkeys;

    /* The output of `rope_angles`. Angle i rotates the pair (2i, 2i + 1) if `interleaved`, or (i, i + rope / 2). */
    struct tensor angles;
    bool interleaved;

    /* The matrices of the heads, which are `expert_stride` apart and not quantized. */
    struct matrix key_weights;   /* K: [latent][key] */
    struct matrix value_weights; /* V: [value][latent] */
    float scale;                 /* of the scores; positive */

    /* A row for which all visible positions are selected gets the same bits as without a selection. */
    struct selection_mask selection;
    int max_selected; /* an upper bound on the positions that a row attends to; may be 0 without a selection */

    struct tensor out; /* [rows][heads * value] */
    float *logsumexps; /* [rows][heads]: the log of each softmax's denominator; NULL without a backward pass */
    void *workspace;
};

/* The same columns of each head of a tensor of activations. */
struct head_view {
    struct tensor first; /* those of head 0 */
    int pitch;           /* elements from one head to the next, or 0 if all heads share the columns */
};

static inline struct head_view head_view_of(struct tensor tensor, int first_column, int width, int pitch)
{
    struct head_view view = {tensor_columns(tensor, first_column, width), pitch};
    return view;
}

/* Computes y = x W' for each head, with W the head's matrix. If the heads share y, it gets the sum of their results. */
struct head_product {
    int heads;
    struct matrix weights;
    struct head_view x, y;
    bool transposed;  /* y = x W instead */
    bool accumulates; /* only if the heads share y: the sum is added to it */
};

/* The forward pass calls `prepare` and `forward`. The operations after those are the parts of the backward pass. */
struct latent_ops {
    int max_latent, max_rope; /* limits on the shape */

    /* Applies RoPE to q, and sets `keys`. In a paged batch, it stores the keys in the pages instead. */
    void (*prepare)(struct device *device, const struct latent_attention *op);

    /* Returns the size in bytes of the workspace of `forward`. It depends only on the shape, `max_selected` and the
     * batch's counts and bounds, and never decreases when one of those increases. */
    size_t (*workspace)(const struct device *device, const struct latent_attention *op);

    /* Sets `out` and `logsumexps`. Its time follows the number of selected positions, and not the context. */
    void (*forward)(struct device *device, const struct latent_attention *op);

    void (*multiply_heads)(struct device *device, const struct head_product *op);

    /* Copies each head of `from` to the start of that head of `to`, and fills the rest with zeros. */
    void (*copy_heads)(struct device *device, int heads, struct head_view to, struct head_view from);

    /* Adds each head of `from` to the fp32 `sum`, which has the width of one. */
    void (*add_heads)(struct device *device, int heads, struct tensor sum, struct head_view from);

    /* Backpropagates `dq` through RoPE in place. `dropes` has each head's gradient of the rotary key, or with a pitch
     * of 0 their sum. The sum goes back through RoPE into the rotary key's columns of `dcompressed`. */
    void (*rope_backward)(struct device *device, const struct latent_attention *op, struct tensor dq,
                          struct head_view dropes, struct tensor dcompressed);
};
