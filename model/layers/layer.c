/* Each rank of a replica holds the whole residual stream. It computes its own heads, columns and experts, and the ranks
 * add up what each half of a layer contributes. Each backward function is the mirror of the forward one above it. */
#include "model/layers/layer.h"

static const struct {
    const struct block_kind *kind;
    int half;
} blocks[BLOCK_OUTPUT] = {
    [BLOCK_ATTENTION] = {&attention_block, 0},
    [BLOCK_DELTA] = {&delta_block, 0},
    [BLOCK_MLP] = {&mlp_block, 1},
    [BLOCK_SHARED_EXPERT] = {&shared_expert_block, 1},
    [BLOCK_EXPERTS] = {&experts_block, 1},
};

size_t layer_carve(struct layer *layer, struct pass *pass, int index, struct carver *kept, char *scratch)
{
    const struct model *model = pass->model;
    *layer =
        (struct layer){pass, model->device, &model->config, &model->weights.layers[index], index, pass->batch->rows};
    layer->middle = carve_rows(kept, layer->rows, model->config.hidden_size);
    size_t scratch_size = 0;
    for (enum block block = 0; block < BLOCK_OUTPUT; block++) {
        struct carver own = {scratch};
        if (config_has(layer->config, index, block))
            blocks[block].kind->carve(layer, kept, &own);
        scratch_size = MAX(scratch_size, own.used);
    }
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        const struct projection_kind *kind = &projection_kinds[p];
        if (config_has(layer->config, index, kind->block) && !kind->frozen)
            layer->low[p] = carve_rows(kept, kind->per_expert ? routing_places(&layer->experts.routing) : layer->rows,
                                       pass->low_stride);
    }
    return scratch_size;
}

static struct linear linear_of(const struct layer *layer, enum projection projection, const float *x)
{
    struct linear op = pass_linear(layer->pass, layer->index, projection, NULL, layer->rows, x, layer->low[projection]);
    op.routing = projection_kinds[projection].per_expert ? &layer->experts.routing : NULL;
    return op;
}

void layer_project(const struct layer *layer, enum projection projection, const float *x, float *y)
{
    struct linear op = linear_of(layer, projection, x);
    layer->device->linear(layer->device, &op, y);
}

void layer_project_backward(const struct layer *layer, enum projection projection, const float *x, const float *dy,
                            bool accumulate, float *dx)
{
    struct linear op = linear_of(layer, projection, x);
    layer->device->linear_backward(layer->device, &op, dy, layer->pass->dlow, dx, accumulate);
}

static size_t stream_floats(const struct layer *layer)
{
    return (size_t)layer->rows * (size_t)layer->config->hidden_size;
}

static struct norm norm_of(const struct layer *layer, int half, const float *stream)
{
    return pass_norm(layer->pass, stream, layer->weights->norms[half], (size_t)layer->rows, layer->config->hidden_size);
}

static void half_forward(const struct layer *layer, int half, const float *stream, float *out)
{
    const struct pass *pass = layer->pass;
    struct norm norm = norm_of(layer, half, stream);
    layer->device->norm(layer->device, &norm, pass->normed);
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].half == half && config_has(layer->config, layer->index, block))
            blocks[block].kind->forward(layer, pass->normed);
    tensors_sum(pass->model->replica, pass->branch, stream_floats(layer));
    layer->device->add(layer->device, stream, pass->branch, stream_floats(layer), out);
}

/* The normalized stream is cheaper to compute again than to keep. */
static void half_backward(const struct layer *layer, int half, const float *stream)
{
    const struct pass *pass = layer->pass;
    float *dnormed = layer->index > 0 || half > 0 ? pass->branch : NULL; /* nothing before the first layer is trained */
    struct norm norm = norm_of(layer, half, stream);
    layer->device->norm(layer->device, &norm, pass->normed);
    for (enum block block = 0; block < BLOCK_OUTPUT; block++)
        if (blocks[block].half == half && config_has(layer->config, layer->index, block))
            blocks[block].kind->backward(layer, pass->normed, dnormed);
    if (!dnormed)
        return;
    tensors_sum(pass->model->replica, dnormed, stream_floats(layer));
    layer->device->norm_backward(layer->device, &norm, dnormed, dnormed);
    layer->device->add(layer->device, pass->dstream, dnormed, stream_floats(layer), pass->dstream);
}

void layer_forward(const struct layer *layer)
{
    half_forward(layer, 0, layer->pass->stream[layer->index], layer->middle);
    half_forward(layer, 1, layer->middle, layer->pass->stream[layer->index + 1]);
}

void layer_backward(const struct layer *layer)
{
    half_backward(layer, 1, layer->middle);
    half_backward(layer, 0, layer->pass->stream[layer->index]);
}
