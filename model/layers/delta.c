/* Gated DeltaNet: short convolutions of q, k and v, the delta rule, and a gated norm of its output. */
#include "model/layers/layer.h"

#define L2_NORM_EPSILON 1e-6F /* added to the sum of squares when a head of q or k is normalized */

static struct delta_shape shape_of(const struct model *model)
{
    return (struct delta_shape){model->shard.delta_heads, model->config.delta_value_size};
}

/* The convolution's state comes first, and then the delta rule's. */
size_t delta_layer_state_floats(const struct model *model)
{
    return convolution_state_floats(shape_of(model)) + delta_state_floats(shape_of(model));
}

/* Returns one projection's columns of a tensor that is laid out like the output of its fused set. */
static struct tensor columns_of(const struct layer *layer, struct tensor tensor, enum projection projection)
{
    int first = 0;
    for (enum projection p = projection; projection_kinds[p].fused; p--)
        first += model_projection_width(layer->pass->model, p - 1);
    return tensor_columns(tensor, first, model_projection_width(layer->pass->model, projection));
}

/* When a pass is only measured, the layer may have no weights. Only the shapes of this operation and of rule_of's are
 * read then. */
static struct convolution convolution_of(const struct layer *layer)
{
    const struct model *model = layer->pass->model;
    const struct delta_tensors *t = &layer->delta;
    struct convolution op = {
        .recurrence = layer->pass->recurrence,
        .shape = shape_of(model),
        .epsilon = L2_NORM_EPSILON / (float)model->shard.delta_heads.size,
        .x = tensor_columns(t->qkvz, 0, t->qkv.width),
        .y = t->qkv,
        .state_offset =
            (size_t)config_count(layer->config, BLOCK_DELTA, layer->index) * delta_layer_state_floats(model),
        .workspace = layer->pass->workspace,
    };
    if (layer->weights)
        memcpy(op.weights, layer->weights->convolutions, sizeof op.weights);
    return op;
}

static struct delta_rule rule_of(const struct layer *layer, const struct convolution *convolution)
{
    const struct delta_tensors *t = &layer->delta;
    return (struct delta_rule){
        .recurrence = convolution->recurrence,
        .shape = convolution->shape,
        .rates = layer->weights ? layer->weights->delta_rates : NULL,
        .biases = layer->weights ? layer->weights->delta_biases : NULL,
        .q = columns_of(layer, t->qkv, PROJECTION_DELTA_Q),
        .k = columns_of(layer, t->qkv, PROJECTION_DELTA_K),
        .v = columns_of(layer, t->qkv, PROJECTION_DELTA_V),
        .a = columns_of(layer, t->ab, PROJECTION_DELTA_A),
        .b = columns_of(layer, t->ab, PROJECTION_DELTA_B),
        .out = t->out,
        .deltas = t->deltas,
        .state_offset = convolution->state_offset + convolution_state_floats(convolution->shape),
        .workspace = convolution->workspace,
    };
}

static struct gated_norm norm_of(const struct layer *layer)
{
    const struct delta_tensors *t = &layer->delta;
    return (struct gated_norm){
        .x = t->out,
        .z = columns_of(layer, t->qkvz, PROJECTION_DELTA_Z),
        .y = t->gated,
        .size = layer->config->delta_value_size,
        .weight = layer->weights->delta_norm,
        .epsilon = layer->config->norm_epsilon,
    };
}

static void allocate(struct layer *layer, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct pass *pass = layer->pass;
    struct delta_tensors *t = &layer->delta;
    int channels = delta_channels(shape_of(pass->model)),
        values = model_projection_width(pass->model, PROJECTION_DELTA_V);
    int gates = model_fused_width(pass->model, PROJECTION_DELTA_A);
    bool backward = pass->batch->backward_through_layers;
    *t = (struct delta_tensors){0};
    t->qkvz = layer_alloc_activations(layer, kept, channels + values);
    t->ab = bump_alloc_tensor(kept, DTYPE_F32, layer->rows, gates);
    t->qkv = layer_alloc_activations(layer, kept, channels);
    t->out = layer_alloc_activations(layer, kept, values);
    t->gated = layer_alloc_activations(layer, scratch, values);
    if (backward) {
        t->deltas = layer_alloc_activations(layer, kept, values);
        t->dout = layer_alloc_activations(layer, scratch, values);
        t->dqkv = layer_alloc_activations(layer, scratch, channels);
        t->dab = layer_alloc_activations(layer, scratch, gates);
    }

    const struct recurrence_ops *ops = &layer->device->recurrence;
    struct convolution convolution = convolution_of(layer);
    struct delta_rule rule = rule_of(layer, &convolution);
    pass_need_workspace(pass, ops->convolution_workspace(layer->device, &convolution, backward));
    pass_need_workspace(pass, ops->delta_workspace(layer->device, &rule, backward));
}

static void forward(const struct layer *layer)
{
    struct device *device = layer->device;
    const struct pass *pass = layer->pass;
    const struct delta_tensors *t = &layer->delta;
    struct convolution convolution = convolution_of(layer);
    struct delta_rule rule = rule_of(layer, &convolution);
    struct gated_norm norm = norm_of(layer);

    layer_project(layer, PROJECTION_DELTA_Q, pass->normed, t->qkvz);
    layer_project(layer, PROJECTION_DELTA_A, pass->normed, t->ab);
    device->recurrence.convolve(device, &convolution);
    device->recurrence.delta_rule(device, &rule);
    device->recurrence.gated_norm(device, &norm);
    layer_project(layer, PROJECTION_DELTA_OUT, t->gated, pass->branch);
}

static void backward(const struct layer *layer, struct tensor dnormed)
{
    struct device *device = layer->device;
    const struct pass *pass = layer->pass;
    const struct delta_tensors *t = &layer->delta;
    struct convolution convolution = convolution_of(layer);
    struct delta_rule rule = rule_of(layer, &convolution);
    struct gated_norm norm = norm_of(layer);
    struct delta_gradients d = {
        .out = t->dout,
        .q = columns_of(layer, t->dqkv, PROJECTION_DELTA_Q),
        .k = columns_of(layer, t->dqkv, PROJECTION_DELTA_K),
        .v = columns_of(layer, t->dqkv, PROJECTION_DELTA_V),
        .a = columns_of(layer, t->dab, PROJECTION_DELTA_A),
        .b = columns_of(layer, t->dab, PROJECTION_DELTA_B),
    };

    /* The output projection's input is not kept. The norm's backward pass recomputes it, just before the LoRA gradients
     * need it. */
    struct linear last = layer_linear(layer, PROJECTION_DELTA_OUT, t->gated, pass->branch);
    struct linear_gradients dlast = layer_gradients(layer, &last, pass->dbranch, SET, t->dout);
    device->linear.backward(device, &last, &dlast);
    device->recurrence.gated_norm_backward(device, &norm, t->dout);
    device->linear.lora_gradients(device, &last, &dlast);

    device->recurrence.delta_rule_backward(device, &rule, &d);
    device->recurrence.convolve_backward(device, &convolution, t->dqkv);
    layer_project_backward(layer, PROJECTION_DELTA_Q, pass->normed, t->qkvz, SET, dnormed);
    layer_project_backward(layer, PROJECTION_DELTA_A, pass->normed, t->dab, ADD, dnormed);
}

const struct block_kind delta_block = {allocate, forward, backward};
