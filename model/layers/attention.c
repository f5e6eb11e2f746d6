/* Grouped-query attention with rotary positions, and in some families with head norms and a gate on its output. */
#include "model/layers/layer.h"

/* Returns whether the normalized and rotated q and k can overwrite the projected queries and keys. They cannot if the
 * backward pass of the head norms needs the projected values, or if gates lie between the queries. Then q and k are
 * scratch, and the backward pass recomputes them, which costs less than keeping them. */
static bool prepares_in_place(const struct layer *layer)
{
    return !layer->config->gated_attention &&
           !(layer->config->head_norms && layer->pass->batch->backward_through_layers);
}

static void allocate(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct pass *pass = layer->pass;
    const struct head_shape *heads = &pass->model->shard.heads;
    struct attention_tensors *t = &layer->attention;
    bool backward = pass->batch->backward_through_layers, in_place = prepares_in_place(layer);
    int queries = heads->queries * heads->size, keys = heads->keys * heads->size;
    *t = (struct attention_tensors){
        .qkv = layer_alloc_activations(layer, kept, model_fused_width(pass->model, PROJECTION_Q))};
    t->out = t->gated = layer_alloc_activations(layer, kept, queries);
    t->q = in_place ? tensor_columns(t->qkv, 0, queries) : layer_alloc_activations(layer, scratch, queries);
    t->k = in_place ? tensor_columns(t->qkv, queries, keys) : layer_alloc_activations(layer, scratch, keys);
    pass_need_workspace(pass, layer->device->attention.workspace(layer->device, heads, &pass->description, backward));
    if (!backward)
        return;
    t->logsumexps = bump_alloc(kept, (size_t)layer->rows * (size_t)heads->queries, sizeof *t->logsumexps);
    if (layer->config->gated_attention)
        t->gated = layer_alloc_activations(layer, scratch, queries);
    t->dout = layer_alloc_activations(layer, scratch, queries);
    t->dqkv = layer_alloc_activations(layer, scratch, t->qkv.width);
}

static struct attention attention_of(const struct layer *layer)
{
    const struct pass *pass = layer->pass;
    const struct attention_tensors *t = &layer->attention;
    return (struct attention){
        .heads = pass->model->shard.heads,
        .batch = &pass->description,
        .cache = {pass->batch->kv_plane_stride, config_count(layer->config, BLOCK_ATTENTION, layer->index)},
        .qkv = t->qkv,
        .gated = layer->config->gated_attention,
        .query_norm = layer->weights->query_norm,
        .key_norm = layer->weights->key_norm,
        .epsilon = layer->config->norm_epsilon,
        .angles = pass->angles,
        .q = t->q,
        .k = t->k,
        .out = t->out,
        .logsumexps = t->logsumexps,
        .workspace = pass->workspace,
    };
}

static void forward(const struct layer *layer)
{
    struct device *device = layer->device;
    const struct attention_tensors *t = &layer->attention;
    struct attention op = attention_of(layer);
    layer_project(layer, PROJECTION_Q, layer->pass->normed, t->qkv);
    device->attention.prepare(device, &op);
    device->attention.forward(device, &op);
    if (op.gated)
        device->attention.gate(device, &op, t->gated);
    layer_project(layer, PROJECTION_O, t->gated, layer->pass->branch);
}

static void backward(const struct layer *layer, struct tensor dnormed)
{
    struct device *device = layer->device;
    const struct attention_tensors *t = &layer->attention;
    struct attention op = attention_of(layer);
    if (!prepares_in_place(layer))
        device->attention.prepare(device, &op);
    if (op.gated)
        device->attention.gate(device, &op, t->gated);

    layer_project_backward(layer, PROJECTION_O, t->gated, layer->pass->dbranch, SET, t->dout);
    if (op.gated)
        device->attention.gate_backward(device, &op, t->dout, t->dqkv);
    device->attention.backward(device, &op, t->dout, t->dqkv);
    device->attention.prepare_backward(device, &op, t->dqkv);
    layer_project_backward(layer, PROJECTION_Q, layer->pass->normed, t->dqkv, SET, dnormed);
}

const struct block_kind attention_block = {allocate, forward, backward};
