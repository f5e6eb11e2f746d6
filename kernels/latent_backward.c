/* The latents are expanded into each head's keys and values, and these go through the backward pass of ordinary
 * attention. Its probabilities come from the logsumexps of the absorbed form, which differ only by rounding.
 *
 * Expanded keys are many times the size of the latents. So a row chunk expands one block of rows at a time, first its
 * own and then those of its context, and adds up the blocks' gradients in fp32. */
#include "kernels/latent_backward.h"

#include "base/memory.h"

#define MIN_BLOCK_ROWS 128

/* The expanded form, with its tensors in the workspace. The keys and values have one block of rows. */
struct expanded {
    struct attention op;
    struct tensor dout, dqkv;
    struct tensor dk, dv, dq_sum; /* only in a row chunk; fp32, and dk and dv are columns of `dqkv` if that is too */
    struct tensor dkeys;          /* only in a row chunk: a block's gradient of the latent attention's `keys` */
    char *workspace;
    size_t size; /* of those tensors, in bytes */
};

static bool is_row_chunk(const struct latent_attention *op)
{
    return op->dkeys.width > 0;
}

static struct tensor add_tensor(struct expanded *e, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = {e->workspace ? e->workspace + e->size : NULL, dtype, rows, width, tensor_stride(width)};
    e->size += ROUND_UP(tensor_extent(tensor), 256);
    return tensor;
}

static struct expanded lay_out(const struct device *device, const struct latent_attention *op, char *workspace)
{
    enum dtype dtype = device->activations;
    int heads = op->shape.heads, size = latent_expanded_size(&op->shape), width = heads * size;
    int rows = op->batch->rows, block_rows = MAX(rows, MIN(op->batch->context_rows, MIN_BLOCK_ROWS));
    struct expanded e = {{{heads, heads, size, 1},
                          op->batch,
                          .scale = op->scale,
                          .selection = op->selection,
                          .logsumexps = op->logsumexps},
                         .workspace = workspace};
    e.op.qkv = add_tensor(&e, dtype, block_rows, 3 * width);
    e.dqkv = add_tensor(&e, dtype, block_rows, 3 * width);
    e.op.out = add_tensor(&e, dtype, rows, op->shape.value < size ? width : 0);
    e.dout = add_tensor(&e, dtype, rows, e.op.out.width);
    if (is_row_chunk(op)) {
        e.dk = dtype == DTYPE_F32 ? attention_keys(&e.op, e.dqkv) : add_tensor(&e, DTYPE_F32, block_rows, width);
        e.dv = dtype == DTYPE_F32 ? attention_values(&e.op, e.dqkv) : add_tensor(&e, DTYPE_F32, block_rows, width);
        e.dq_sum = add_tensor(&e, DTYPE_F32, rows, width);
        e.dkeys = add_tensor(&e, dtype, block_rows, op->dkeys.width);
    }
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

/* Returns the queries' columns and rows of the expanded `qkv`, or of its gradient. */
static struct tensor queries_in(const struct attention *expanded, struct tensor qkv)
{
    return tensor_rows(tensor_columns(qkv, 0, qkv.width / 3), 0, expanded->batch->rows);
}

/* Expands some rows of `keys`, and returns the result. */
static struct key_rows expand(struct device *device, const struct latent_attention *op,
                              const struct attention *expanded, int first_row, int rows)
{
    const struct latent_ops *ops = &device->latent;
    const struct latent_shape *s = &op->shape;
    int size = expanded->heads.size;
    struct tensor keys = tensor_rows(op->keys, first_row, rows), qkv = tensor_rows(expanded->qkv, 0, rows);
    struct tensor k = attention_keys(expanded, qkv), v = attention_values(expanded, qkv);
    struct head_view latents = head_view_of(keys, 0, s->latent, 0);
    ops->multiply_heads(device, &(struct head_product){s->heads, op->key_weights, latents,
                                                       head_view_of(k, 0, s->key, size), .transposed = true});
    ops->copy_heads(device, s->heads, head_view_of(k, s->key, size - s->key, size),
                    head_view_of(keys, s->latent, s->rope, 0));
    ops->multiply_heads(
        device, &(struct head_product){s->heads, op->value_weights, latents, head_view_of(v, 0, s->value, size)});
    if (s->value < size)
        ops->copy_heads(device, s->heads, head_view_of(v, s->value, size - s->value, size), head_view_of(v, 0, 0, 0));
    return (struct key_rows){first_row, k, v};
}

/* The backward pass of `expand`. It sets the latents' columns of `dkeys`, and returns each head's gradient of the
 * rotary key. */
static struct head_view expand_backward(struct device *device, const struct latent_attention *op,
                                        const struct expanded *e, struct tensor dkeys)
{
    const struct latent_ops *ops = &device->latent;
    const struct latent_shape *s = &op->shape;
    int size = e->op.heads.size;
    struct tensor dqkv = tensor_rows(e->dqkv, 0, dkeys.rows);
    struct tensor dk = attention_keys(&e->op, dqkv), dv = attention_values(&e->op, dqkv);
    struct head_view dlatents = head_view_of(dkeys, 0, s->latent, 0);
    ops->multiply_heads(device,
                        &(struct head_product){s->heads, op->key_weights, head_view_of(dk, 0, s->key, size), dlatents});
    ops->multiply_heads(device, &(struct head_product){s->heads, op->value_weights, head_view_of(dv, 0, s->value, size),
                                                       dlatents, .transposed = true, .accumulates = true});
    return head_view_of(dk, s->key, s->rope, size);
}

/* Adds the terms of a block of rows to those rows of the op's `dkeys`, and to `dq_sum`. */
static void block_backward(struct device *device, const struct latent_attention *op, struct expanded *e, int first_row,
                           int rows)
{
    const struct latent_ops *ops = &device->latent;
    const struct latent_shape *s = &op->shape;
    struct key_rows *block = &e->op.key_rows;
    struct tensor dqkv = tensor_rows(e->dqkv, 0, rows), dkeys = tensor_rows(e->dkeys, 0, rows);
    *block = expand(device, op, &e->op, first_row, rows);
    block->dk = tensor_rows(e->dk, 0, rows);
    block->dv = tensor_rows(e->dv, 0, rows);
    device->attention.backward(device, &e->op, e->dout, e->dqkv);
    if (dqkv.dtype != DTYPE_F32) {
        device->rows.copy(device, attention_keys(&e->op, dqkv), block->dk);
        device->rows.copy(device, attention_values(&e->op, dqkv), block->dv);
    }
    struct head_view dropes = expand_backward(device, op, e, dkeys);
    struct tensor sums = tensor_rows(op->dkeys, first_row, rows);
    ops->add_heads(device, 1, tensor_columns(sums, 0, s->latent), head_view_of(dkeys, 0, s->latent, 0));
    ops->add_heads(device, s->heads, tensor_columns(sums, s->latent, s->rope), dropes);
    ops->add_heads(device, 1, e->dq_sum, (struct head_view){queries_in(&e->op, e->dqkv)});
}

/* Sets the queries' columns of `dqkv`, and returns the whole gradient of the chunk's own `keys`, as activations. */
static struct tensor chunk_backward(struct device *device, const struct latent_attention *op, struct expanded *e)
{
    const struct batch_description *batch = op->batch;
    struct tensor dkeys = tensor_rows(e->dkeys, 0, batch->rows);
    device->zero(device, e->dq_sum.data, tensor_extent(e->dq_sum));
    block_backward(device, op, e, 0, batch->rows);
    for (int first = -batch->context_rows; first < 0; first += e->dqkv.rows)
        block_backward(device, op, e, first, MIN(e->dqkv.rows, -first));
    device->rows.copy(device, queries_in(&e->op, e->dqkv), e->dq_sum);
    device->rows.copy(device, dkeys, op->dkeys);
    return dkeys;
}

void latent_backward(struct device *device, const struct latent_attention *op, struct tensor dout, struct tensor dq,
                     struct tensor dcompressed)
{
    const struct latent_shape *s = &op->shape;
    struct expanded e = lay_out(device, op, op->workspace);
    e.op.q = pad_heads(device, &e.op.heads, op->q, queries_in(&e.op, e.op.qkv));
    e.op.out = pad_heads(device, &e.op.heads, op->out, e.op.out);
    e.dout = pad_heads(device, &e.op.heads, dout, e.dout);
    struct tensor dkeys = dcompressed;
    struct head_view dropes;
    if (is_row_chunk(op)) {
        dkeys = chunk_backward(device, op, &e);
        dropes = head_view_of(dkeys, s->latent, s->rope, 0);
    } else {
        e.op.k = expand(device, op, &e.op, 0, op->batch->rows).k;
        device->attention.backward(device, &e.op, e.dout, e.dqkv);
        dropes = expand_backward(device, op, &e, dkeys);
    }
    int query = s->key + s->rope;
    struct norm norm = {tensor_columns(op->compressed, 0, s->latent), .weight = op->latent_norm, op->epsilon};
    device->rows.norm_backward(device, &norm, tensor_columns(dkeys, 0, s->latent), (struct tensor){0},
                               tensor_columns(dcompressed, 0, s->latent));
    device->latent.copy_heads(device, s->heads, head_view_of(dq, 0, query, query),
                              head_view_of(queries_in(&e.op, e.dqkv), 0, query, e.op.heads.size));
    device->latent.rope_backward(device, op, dq, dropes, dcompressed);
}
