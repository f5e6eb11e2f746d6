/* Each rank of a replica holds the whole residual stream. It computes its own heads and MLP columns, and the ranks add
 * up what each branch contributes. Each backward function is the mirror of the forward one above it. */
#include "model/pass/transformer.h"

#include "base/memory.h"

struct layer {
    struct pass *pass;
    struct device *device;
    int index;
    const struct layer_weights *weights;
    const struct activations *saved;
    const float *input;
    size_t rows;
    int hidden_size;
};

static int first_kept_layer(const struct pass *pass)
{
    return pass->model->config.layers - pass->kept;
}

static struct layer layer_at(struct pass *pass, int index)
{
    return (struct layer){
        .pass = pass,
        .device = pass->model->device,
        .index = index,
        .weights = &pass->model->weights.layers[index],
        .saved = &pass->activations[MAX(index - first_kept_layer(pass), 0)],
        .input = pass->stream[index],
        .rows = (size_t)pass->batch->rows,
        .hidden_size = pass->model->config.hidden_size,
    };
}

static void project(const struct layer *layer, enum projection projection, const float *x, float *y)
{
    struct linear op =
        pass_linear(layer->pass, layer->index, projection, NULL, (int)layer->rows, x, layer->saved->low[projection]);
    layer->device->linear(layer->device, &op, y);
}

enum { SET = false, ADD = true };

static void project_backward(const struct layer *layer, enum projection projection, const float *x, const float *dy,
                             bool accumulate, float *dx)
{
    struct linear op =
        pass_linear(layer->pass, layer->index, projection, NULL, (int)layer->rows, x, layer->saved->low[projection]);
    layer->device->linear_backward(layer->device, &op, dy, layer->pass->dlow, dx, accumulate);
}

/* A branch starts from the normalized stream. That is cheaper to compute again than to keep. */
static const float *open_branch(const struct layer *layer, const float *stream, const float *weight)
{
    struct norm norm = pass_norm(layer->pass, stream, weight, layer->rows, layer->hidden_size);
    layer->device->norm(layer->device, &norm, layer->pass->normed);
    return layer->pass->normed;
}

/* Takes the ranks' gradients of the normalized stream from `branch`, and adds them to the stream's. */
static void open_branch_backward(const struct layer *layer, const float *stream, const float *weight)
{
    struct pass *pass = layer->pass;
    size_t count = layer->rows * (size_t)layer->hidden_size;
    struct norm norm = pass_norm(pass, stream, weight, layer->rows, layer->hidden_size);
    collective_sum(pass->model->replica, pass->branch, count);
    layer->device->norm_backward(layer->device, &norm, pass->branch, pass->branch);
    layer->device->add(layer->device, pass->dstream, pass->branch, count, pass->dstream);
}

static void close_branch(const struct layer *layer, const float *stream, float *out)
{
    size_t count = layer->rows * (size_t)layer->hidden_size;
    collective_sum(layer->pass->model->replica, layer->pass->branch, count);
    layer->device->add(layer->device, stream, layer->pass->branch, count, out);
}

static void position_heads(const struct layer *layer, const float *raw, const float *norm_weight, int heads, float *x)
{
    int size = layer->pass->model->config.head_size;
    struct norm norm = pass_norm(layer->pass, raw, norm_weight, layer->rows * (size_t)heads, size);
    if (norm_weight)
        layer->device->norm(layer->device, &norm, x);
    layer->device->rope(layer->device, x, (int)layer->rows, heads, size, layer->pass->angles, false);
}

static void position_heads_backward(const struct layer *layer, const float *raw, const float *norm_weight, int heads,
                                    float *dx)
{
    int size = layer->pass->model->config.head_size;
    struct norm norm = pass_norm(layer->pass, raw, norm_weight, layer->rows * (size_t)heads, size);
    layer->device->rope(layer->device, dx, (int)layer->rows, heads, size, layer->pass->angles, true);
    if (norm_weight)
        layer->device->norm_backward(layer->device, &norm, dx, dx);
}

static struct attention attention_of(const struct layer *layer)
{
    const struct batch *batch = layer->pass->batch;
    return (struct attention){
        .heads = layer->pass->model->slice.heads,
        .segments = batch->segments,
        .segment_count = batch->segment_count,
        .rows = batch->rows,
        .cache = batch->cache,
        .layer = layer->index,
        .q = layer->saved->q,
        .k = layer->saved->k,
        .v = layer->saved->v,
        .out = layer->saved->attended,
        .log_sums = layer->saved->log_sums,
        .workspace = layer->pass->attention_workspace,
    };
}

static void attention_forward(const struct layer *layer)
{
    const struct activations *saved = layer->saved;
    struct attention attention = attention_of(layer);
    const float *normed = open_branch(layer, layer->input, layer->weights->attention_norm);
    project(layer, PROJECTION_Q, normed, saved->raw_q);
    project(layer, PROJECTION_K, normed, saved->raw_k);
    project(layer, PROJECTION_V, normed, saved->v);
    position_heads(layer, saved->raw_q, layer->weights->query_norm, attention.heads.queries, saved->q);
    position_heads(layer, saved->raw_k, layer->weights->key_norm, attention.heads.keys, saved->k);
    layer->device->attention(layer->device, &attention);
    project(layer, PROJECTION_O, saved->attended, layer->pass->branch);
    close_branch(layer, layer->input, saved->middle);
}

static void attention_backward(const struct layer *layer)
{
    const struct pass *pass = layer->pass;
    const struct activations *saved = layer->saved;
    struct attention attention = attention_of(layer);
    project_backward(layer, PROJECTION_O, saved->attended, pass->dstream, SET, pass->dattended);
    layer->device->attention_backward(layer->device, &attention, pass->dattended, pass->dq, pass->dk, pass->dv);
    position_heads_backward(layer, saved->raw_q, layer->weights->query_norm, attention.heads.queries, pass->dq);
    position_heads_backward(layer, saved->raw_k, layer->weights->key_norm, attention.heads.keys, pass->dk);

    float *dnormed = layer->index > 0 ? pass->branch : NULL; /* nothing before the first layer is trained */
    const float *normed = open_branch(layer, layer->input, layer->weights->attention_norm);
    project_backward(layer, PROJECTION_Q, normed, pass->dq, SET, dnormed);
    project_backward(layer, PROJECTION_K, normed, pass->dk, ADD, dnormed);
    project_backward(layer, PROJECTION_V, normed, pass->dv, ADD, dnormed);
    if (dnormed)
        open_branch_backward(layer, layer->input, layer->weights->attention_norm);
}

static size_t mlp_count(const struct layer *layer)
{
    return layer->rows * (size_t)layer->weights->matrices[PROJECTION_UP].outputs;
}

static void mlp_forward(const struct layer *layer, float *out)
{
    const struct activations *saved = layer->saved;
    const float *normed = open_branch(layer, saved->middle, layer->weights->mlp_norm);
    project(layer, PROJECTION_GATE, normed, saved->gate);
    project(layer, PROJECTION_UP, normed, saved->up);
    layer->device->swiglu(layer->device, saved->gate, saved->up, mlp_count(layer), layer->pass->swiglu);
    project(layer, PROJECTION_DOWN, layer->pass->swiglu, layer->pass->branch);
    close_branch(layer, saved->middle, out);
}

static void mlp_backward(const struct layer *layer)
{
    const struct pass *pass = layer->pass;
    const struct activations *saved = layer->saved;
    layer->device->swiglu(layer->device, saved->gate, saved->up, mlp_count(layer), pass->swiglu);
    project_backward(layer, PROJECTION_DOWN, pass->swiglu, pass->dstream, SET, pass->dswiglu);
    layer->device->swiglu_backward(layer->device, saved->gate, saved->up, pass->dswiglu, mlp_count(layer));

    const float *normed = open_branch(layer, saved->middle, layer->weights->mlp_norm);
    project_backward(layer, PROJECTION_GATE, normed, saved->gate, SET, pass->branch);
    project_backward(layer, PROJECTION_UP, normed, saved->up, ADD, pass->branch);
    open_branch_backward(layer, saved->middle, layer->weights->mlp_norm);
}

static void layer_forward(struct pass *pass, int index)
{
    struct layer layer = layer_at(pass, index);
    attention_forward(&layer);
    mlp_forward(&layer, pass->stream[index + 1]);
}

void transformer_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    struct device *device = model->device;
    int first_token = model->slice.projections[PROJECTION_UNEMBED].outputs.first;
    device->embed(device, &model->weights.embedding, batch->tokens, batch->rows, first_token, pass->stream[0]);
    collective_sum(model->replica, pass->stream[0], (size_t)batch->rows * (size_t)model->config.hidden_size);
    device->rope_angles(device, batch->positions, batch->rows, model->config.rope_frequencies, model->config.head_size,
                        pass->angles);
    for (int index = 0; index < model->config.layers; index++)
        layer_forward(pass, index);
}

void transformer_backward(struct pass *pass)
{
    for (int index = pass->model->config.layers - 1; index >= 0; index--) {
        if (index < first_kept_layer(pass))
            layer_forward(pass, index);
        struct layer layer = layer_at(pass, index);
        mlp_backward(&layer);
        attention_backward(&layer);
    }
}
