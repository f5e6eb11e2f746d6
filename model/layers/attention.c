/* Grouped-query attention with rotary positions, and in some families with head norms and a gate on its output. */
#include "model/layers/layer.h"

static void carve_tensors(struct layer *layer, struct carver *kept, struct carver *scratch)
{
    const struct pass *pass = layer->pass;
    const struct head_shape *heads = &pass->model->slice.heads;
    struct attention_tensors *t = &layer->attention;
    bool gated = layer->config->gated_attention, backward = pass->batch->deep_backward;
    int rows = layer->rows, queries = heads->queries * heads->size, keys = heads->keys * heads->size;
    t->q = carve_rows(kept, rows, queries);
    t->k = carve_rows(kept, rows, keys);
    t->v = carve_rows(kept, rows, keys);
    t->raw_q = layer->config->head_norms ? carve_rows(kept, rows, queries) : t->q;
    t->raw_k = layer->config->head_norms ? carve_rows(kept, rows, keys) : t->k;
    t->gates = carve_rows(kept, rows * gated, queries);
    t->attended = carve_rows(kept, rows, queries);
    t->log_sums = carve_rows(kept, rows, heads->queries);

    t->with_gates = gated ? carve_rows(scratch, rows, 2 * queries) : t->raw_q;
    t->gated = gated ? carve_rows(scratch, rows, queries) : t->attended;
    t->workspace =
        carve(scratch, layer->device->attention_workspace(layer->device, heads, rows, pass->context, backward), 1);
    t->dq = carve_rows(scratch, rows * backward, queries);
    t->dk = carve_rows(scratch, rows * backward, keys);
    t->dv = carve_rows(scratch, rows * backward, keys);
    t->dattended = carve_rows(scratch, rows * backward, queries);
    t->dgates = carve_rows(scratch, rows * backward * gated, queries);
}

static struct rope rope_of(const struct layer *layer, float *x, int heads)
{
    return (struct rope){
        x, layer->rows, heads, layer->config->head_size, layer->config->rope_size, layer->pass->angles};
}

static void position_heads(const struct layer *layer, const float *raw, const float *norm_weight, int heads, float *x)
{
    struct rope rope = rope_of(layer, x, heads);
    struct norm norm = pass_norm(layer->pass, raw, norm_weight, (size_t)layer->rows * (size_t)heads, rope.size);
    if (norm_weight)
        layer->device->norm(layer->device, &norm, x);
    layer->device->rope(layer->device, &rope, false);
}

static void position_heads_backward(const struct layer *layer, const float *raw, const float *norm_weight, int heads,
                                    float *dx)
{
    struct rope rope = rope_of(layer, dx, heads);
    struct norm norm = pass_norm(layer->pass, raw, norm_weight, (size_t)layer->rows * (size_t)heads, rope.size);
    layer->device->rope(layer->device, &rope, true);
    if (norm_weight)
        layer->device->norm_backward(layer->device, &norm, dx, dx);
}

static struct attention attention_of(const struct layer *layer)
{
    const struct batch *batch = layer->pass->batch;
    const struct attention_tensors *t = &layer->attention;
    return (struct attention){
        .heads = layer->pass->model->slice.heads,
        .segments = batch->segments,
        .segment_count = batch->segment_count,
        .rows = batch->rows,
        .cache = batch->cache,
        .layer = config_count(layer->config, BLOCK_ATTENTION, layer->index),
        .q = t->q,
        .k = t->k,
        .v = t->v,
        .out = t->attended,
        .log_sums = t->log_sums,
        .workspace = t->workspace,
    };
}

static void forward(const struct layer *layer, const float *normed)
{
    struct device *device = layer->device;
    const struct attention_tensors *t = &layer->attention;
    struct attention attention = attention_of(layer);
    size_t heads = (size_t)layer->rows * (size_t)attention.heads.queries, size = (size_t)attention.heads.size;
    layer_project(layer, PROJECTION_Q, normed, t->with_gates);
    layer_project(layer, PROJECTION_K, normed, t->raw_k);
    layer_project(layer, PROJECTION_V, normed, t->v);
    if (layer->config->gated_attention) {
        device->copy_rows(device, t->raw_q, size, t->with_gates, 2 * size, heads, (int)size);
        device->copy_rows(device, t->gates, size, t->with_gates + size, 2 * size, heads, (int)size);
    }
    position_heads(layer, t->raw_q, layer->weights->query_norm, attention.heads.queries, t->q);
    position_heads(layer, t->raw_k, layer->weights->key_norm, attention.heads.keys, t->k);
    device->attention(device, &attention);
    if (layer->config->gated_attention)
        device->gate(device, &(struct gate){t->attended, t->gates, heads * size, 1, true}, t->gated);
    layer_project(layer, PROJECTION_O, t->gated, layer->pass->branch);
}

static void backward(const struct layer *layer, const float *normed, float *dnormed)
{
    struct device *device = layer->device;
    const struct attention_tensors *t = &layer->attention;
    struct attention attention = attention_of(layer);
    size_t heads = (size_t)layer->rows * (size_t)attention.heads.queries, size = (size_t)attention.heads.size;
    struct gate gate = {t->attended, t->gates, heads * size, 1, true};
    bool gated = layer->config->gated_attention;
    if (gated)
        device->gate(device, &gate, t->gated);
    layer_project_backward(layer, PROJECTION_O, t->gated, layer->pass->dstream, SET, t->dattended);
    if (gated)
        device->gate_backward(device, &gate, t->dattended, t->dgates);
    device->attention_backward(device, &attention, t->dattended, t->dq, t->dk, t->dv);
    position_heads_backward(layer, t->raw_q, layer->weights->query_norm, attention.heads.queries, t->dq);
    position_heads_backward(layer, t->raw_k, layer->weights->key_norm, attention.heads.keys, t->dk);
    if (gated) {
        device->copy_rows(device, t->with_gates, 2 * size, t->dq, size, heads, (int)size);
        device->copy_rows(device, t->with_gates + size, 2 * size, t->dgates, size, heads, (int)size);
    }
    layer_project_backward(layer, PROJECTION_Q, normed, gated ? t->with_gates : t->dq, SET, dnormed);
    layer_project_backward(layer, PROJECTION_K, normed, t->dk, ADD, dnormed);
    layer_project_backward(layer, PROJECTION_V, normed, t->dv, ADD, dnormed);
}

const struct block_kind attention_block = {carve_tensors, forward, backward};
