/* What the kernels of latent attention share. */
#pragma once

#include "kernels/cuda/kernel.cuh"
#include "kernels/cuda/latent/workspace.h"

/* The argument of a kernel. It holds copies of the host structures that `op` points to. */
struct latent_params {
    struct latent_attention op;
    struct batch_description batch;
    struct latent_keys keys;
};

static inline latent_params latent_params_of(const struct latent_attention *op)
{
    return {*op, *op->batch, latent_keys_of(op)};
}

INLINE bf16 *head_in(const struct head_view &view, int row, int head)
{
    return bf16_row(view.first, row) + head * view.pitch;
}

/* Returns the elements that RoPE rotates of one head of q, or of its gradient. */
INLINE bf16 *query_rope(const latent_shape &shape, struct tensor q, int row, int head)
{
    return bf16_row(q, row) + head * (shape.key + shape.rope) + shape.key;
}

static inline size_t head_view_bytes(const struct head_view &view, int heads)
{
    return tensor_bytes(view.first) * (view.pitch > 0 ? heads : 1);
}

/* Fills in the operations that latent_heads.cu implements. */
void latent_heads_install(struct device *device);
void multiply_heads(struct device *device, const struct head_product *op);
