/* The latents are expanded into each head's keys and values, and these go through the backward pass of ordinary
 * attention. Its probabilities come from the logsumexps of the absorbed form, which differ only by rounding. */
#include "kernels/latent_backward.h"

#include "base/memory.h"

/* The expanded form, with its tensors in the workspace. */
struct expanded {
    struct attention op;
    struct tensor dout, dqkv;
    size_t size; /* of those tensors, in bytes */
};

static struct tensor add_tensor(struct expanded *e, const struct device *device, char *workspace, int width)
{
    struct tensor tensor = {workspace ? workspace + e->size : NULL, device->activations, e->op.batch->rows, width,
                            tensor_stride(width)};
    e->size += ROUND_UP(tensor_extent(tensor), 256);
    return tensor;
}

static struct expanded lay_out(const struct device *device, const struct latent_attention *op, char *workspace)
{
    int heads = op->shape.heads, size = latent_expanded_size(&op->shape);
    struct expanded e = {{{heads, heads, size, 1},
                          op->batch,
                          .scale = op->scale,
                          .selection = op->selection,
                          .logsumexps = op->logsumexps}};
    e.op.qkv = add_tensor(&e, device, workspace, 3 * heads * size);
    e.dqkv = add_tensor(&e, device, workspace, 3 * heads * size);
    e.op.out = add_tensor(&e, device, workspace, op->shape.value < size ? heads * size : 0);
    e.dout = add_tensor(&e, device, workspace, e.op.out.width);
    e.op.workspace = workspace ? workspace + e.size : NULL;
    return e;
}

size_t latent_backward_workspace(const struct device *device, const struct latent_attention *op)
{
    struct expanded e = lay_out(device, op, NULL);
    return e.size + device->attention.workspace(device, &e.op.heads, op->batch, true);
}

/* Returns `tensor` if its heads have the expanded size, and otherwise `padded`, after copying them there. */
static struct tensor pad_heads(struct device *device, const struct head_shape *heads, struct tensor tensor,
                               struct tensor padded)
{
    int size = tensor.width / heads->queries;
    if (size == heads->size)
        return tensor;
    device->latent.copy_heads(device, heads->queries, head_view_of(padded, 0, heads->size, heads->size),
                              head_view_of(tensor, 0, size, size));
    return padded;
}

static void expand(struct device *device, const struct latent_attention *op, struct attention *expanded)
{
    const struct latent_ops *ops = &device->latent;
    const struct latent_shape *s = &op->shape;
    int size = expanded->heads.size;
    struct tensor k = attention_keys(expanded, expanded->qkv), v = attention_values(expanded, expanded->qkv);
    struct head_view latents = head_view_of(op->keys, 0, s->latent, 0);
    ops->multiply_heads(device, &(struct head_product){s->heads, op->key_weights, latents,
                                                       head_view_of(k, 0, s->key, size), .transposed = true});
    ops->copy_heads(device, s->heads, head_view_of(k, s->key, size - s->key, size),
                    head_view_of(op->keys, s->latent, s->rope, 0));
    ops->multiply_heads(
        device, &(struct head_product){s->heads, op->value_weights, latents, head_view_of(v, 0, s->value, size)});
    if (s->value < size)
        ops->copy_heads(device, s->heads, head_view_of(v, s->value, size - s->value, size), head_view_of(v, 0, 0, 0));
    expanded->q = pad_heads(device, &expanded->heads, op->q, tensor_columns(expanded->qkv, 0, k.width));
    expanded->k = k;
    expanded->out = pad_heads(device, &expanded->heads, op->out, expanded->out);
}

void latent_backward(struct device *device, const struct latent_attention *op, struct tensor dout, struct tensor dq,
                     struct tensor dcompressed)
{
    const struct latent_ops *ops = &device->latent;
    const struct latent_shape *s = &op->shape;
    struct expanded e = lay_out(device, op, op->workspace);
    expand(device, op, &e.op);
    device->attention.backward(device, &e.op, pad_heads(device, &e.op.heads, dout, e.dout), e.dqkv);

    int size = e.op.heads.size, query = s->key + s->rope;
    struct tensor dk = attention_keys(&e.op, e.dqkv), dv = attention_values(&e.op, e.dqkv);
    struct head_view dlatents = head_view_of(dcompressed, 0, s->latent, 0);
    ops->multiply_heads(device,
                        &(struct head_product){s->heads, op->key_weights, head_view_of(dk, 0, s->key, size), dlatents});
    ops->multiply_heads(device, &(struct head_product){s->heads, op->value_weights, head_view_of(dv, 0, s->value, size),
                                                       dlatents, .transposed = true, .accumulates = true});
    struct norm norm = {tensor_columns(op->compressed, 0, s->latent), .weight = op->latent_norm, op->epsilon};
    device->rows.norm_backward(device, &norm, dlatents.first, (struct tensor){0}, dlatents.first);
    ops->copy_heads(device, s->heads, head_view_of(dq, 0, query, query), head_view_of(e.dqkv, 0, query, size));
    ops->rope_backward(device, op, dq, head_view_of(dk, s->key, s->rope, size), dcompressed);
}
