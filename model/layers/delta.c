/* Gated DeltaNet: short convolutions of q, k and v, the delta rule, and a gated norm of its output. */
#include "model/layers/layer.h"

enum { Q, K, V, RULE }; /* the parts of a slot; the first three are in the order of their projections */

#define UNIT_EPSILON 1e-6F /* under the root of the length of q and of k */

static size_t part_floats(const struct model *model, int part)
{
    if (part == RULE)
        return delta_state_floats(&model->slice.delta_heads, model->config.delta_value_size);
    return ROUND_UP((CONVOLUTION_TAPS - 1) * (size_t)model->slice.projections[PROJECTION_DELTA_Q + part].outputs.count,
                    16);
}

size_t delta_slot_floats(const struct model *model)
{
    return part_floats(model, Q) + part_floats(model, K) + part_floats(model, V) + part_floats(model, RULE);
}

static void carve_tensors(struct layer *layer, struct carver *kept, struct carver *scratch)
{
    const struct pass *pass = layer->pass;
    const struct head_shape *heads = &pass->model->slice.delta_heads;
    struct delta_tensors *t = &layer->delta;
    for (int part = Q; part <= V; part++) {
        t->sums[part] = layer_carve_like(layer, kept, PROJECTION_DELTA_Q + part);
        t->mixed[part] = layer_carve_like(layer, kept, PROJECTION_DELTA_Q + part);
    }
    t->z = layer_carve_like(layer, kept, PROJECTION_DELTA_V);
    t->surprises = layer_carve_like(layer, kept, PROJECTION_DELTA_V);
    t->out = layer_carve_like(layer, kept, PROJECTION_DELTA_V);
    t->a = carve_rows(kept, layer->rows, heads->queries);
    t->b = carve_rows(kept, layer->rows, heads->queries);
    t->decays = carve_rows(kept, layer->rows, heads->queries);
    t->strengths = carve_rows(kept, layer->rows, heads->queries);

    t->raw = carve_rows(scratch, layer->rows, heads->queries * MAX(heads->size, layer->config->delta_value_size));
    t->q = layer_carve_like(layer, scratch, PROJECTION_DELTA_Q);
    t->k = layer_carve_like(layer, scratch, PROJECTION_DELTA_K);
    t->normed = layer_carve_like(layer, scratch, PROJECTION_DELTA_V);
    t->gated = layer_carve_like(layer, scratch, PROJECTION_DELTA_V);
    t->slots = carve(scratch, (size_t)pass->recurrence.slot_count * delta_slot_floats(pass->model), sizeof(float));
    if (!pass->batch->deep_backward)
        return;
    t->d.q = layer_carve_like(layer, scratch, PROJECTION_DELTA_Q);
    t->d.k = layer_carve_like(layer, scratch, PROJECTION_DELTA_K);
    t->d.v = layer_carve_like(layer, scratch, PROJECTION_DELTA_V);
    t->d.a = carve_rows(scratch, layer->rows, heads->queries);
    t->d.b = carve_rows(scratch, layer->rows, heads->queries);
    t->d.head_q = carve_rows(scratch, layer->rows, heads->queries * heads->size);
    t->d.head_k = carve_rows(scratch, layer->rows, heads->queries * heads->size);
    t->d.out = t->normed;
}

/* A decoded sequence's states last in the cache. In training they are needed only within one operation. */
static struct recurrence recurrence_of(const struct layer *layer, int part)
{
    const struct model *model = layer->pass->model;
    const struct state_cache *cache = layer->pass->batch->states;
    struct recurrence recurrence = layer->pass->recurrence;
    recurrence.slots = layer->delta.slots;
    recurrence.slot_stride = part_floats(model, part);
    if (!cache)
        return recurrence;
    recurrence.slots =
        cache->data + (size_t)config_count(layer->config, BLOCK_DELTA, layer->index) * delta_slot_floats(model);
    recurrence.slot_stride = cache->slot_floats;
    while (part-- > 0)
        recurrence.slots += part_floats(model, part);
    return recurrence;
}

static struct convolution convolution_of(const struct layer *layer, int part)
{
    return (struct convolution){recurrence_of(layer, part), pass_outputs_of(layer->pass, PROJECTION_DELTA_Q + part),
                                layer->weights->convolutions[part], layer->delta.sums[part]};
}

static struct norm unit_norm_of(const struct layer *layer, int part)
{
    const struct head_shape *heads = &layer->pass->model->slice.delta_heads;
    return (struct norm){layer->delta.mixed[part], NULL, (size_t)layer->rows * (size_t)heads->keys, heads->size,
                         UNIT_EPSILON / (float)heads->size};
}

/* Also normalizes q and k, which are cheaper to compute again than to keep. */
static struct delta_rule prepare_rule(const struct layer *layer)
{
    const struct delta_tensors *t = &layer->delta;
    for (int part = Q; part <= K; part++) {
        struct norm norm = unit_norm_of(layer, part);
        layer->device->norm(layer->device, &norm, part == Q ? t->q : t->k);
    }
    return (struct delta_rule){
        .recurrence = recurrence_of(layer, RULE),
        .heads = layer->pass->model->slice.delta_heads,
        .value_size = layer->config->delta_value_size,
        .rates = layer->weights->delta_rates,
        .biases = layer->weights->delta_biases,
        .q = t->q,
        .k = t->k,
        .v = t->mixed[V],
        .a = t->a,
        .b = t->b,
        .out = t->out,
        .surprises = t->surprises,
        .decays = t->decays,
        .strengths = t->strengths,
    };
}

/* Returns the norm. */
static struct norm gate_output(const struct layer *layer)
{
    const struct delta_tensors *t = &layer->delta;
    size_t heads = (size_t)layer->rows * (size_t)layer->pass->model->slice.delta_heads.queries;
    struct norm norm =
        pass_norm(layer->pass, t->out, layer->weights->delta_norm, heads, layer->config->delta_value_size);
    layer->device->norm(layer->device, &norm, t->normed);
    layer->device->swiglu(layer->device, t->z, t->normed, heads * (size_t)norm.width, t->gated);
    return norm;
}

static void forward(const struct layer *layer, const float *normed)
{
    const struct delta_tensors *t = &layer->delta;
    for (int part = Q; part <= V; part++) {
        struct convolution convolution = convolution_of(layer, part);
        layer_project(layer, PROJECTION_DELTA_Q + part, normed, t->raw);
        layer->device->convolve(layer->device, &convolution, t->raw, t->mixed[part]);
    }
    layer_project(layer, PROJECTION_DELTA_Z, normed, t->z);
    layer_project(layer, PROJECTION_DELTA_A, normed, t->a);
    layer_project(layer, PROJECTION_DELTA_B, normed, t->b);
    struct delta_rule rule = prepare_rule(layer);
    layer->device->delta_rule(layer->device, &rule);
    gate_output(layer);
    layer_project(layer, PROJECTION_DELTA_OUT, t->gated, layer->pass->branch);
}

static void backward(const struct layer *layer, const float *normed, float *dnormed)
{
    struct device *device = layer->device;
    const struct delta_tensors *t = &layer->delta;
    struct norm norm = gate_output(layer);
    layer_project_backward(layer, PROJECTION_DELTA_OUT, t->gated, layer->pass->dstream, SET, t->raw);
    device->swiglu_backward(device, t->z, t->normed, t->raw, norm.rows * (size_t)norm.width);
    device->norm_backward(device, &norm, t->normed, t->normed);
    struct delta_rule rule = prepare_rule(layer);
    device->delta_rule_backward(device, &rule, &t->d);
    layer_project_backward(layer, PROJECTION_DELTA_Z, normed, t->z, SET, dnormed);
    layer_project_backward(layer, PROJECTION_DELTA_A, normed, t->d.a, ADD, dnormed);
    layer_project_backward(layer, PROJECTION_DELTA_B, normed, t->d.b, ADD, dnormed);
    for (int part = Q; part <= V; part++) {
        float *dmixed = (float *[]){t->d.q, t->d.k, t->d.v}[part];
        struct convolution convolution = convolution_of(layer, part);
        norm = unit_norm_of(layer, part);
        if (part != V)
            device->norm_backward(device, &norm, dmixed, dmixed);
        device->convolve_backward(device, &convolution, dmixed, t->raw);
        layer_project_backward(layer, PROJECTION_DELTA_Q + part, normed, t->raw, ADD, dnormed);
    }
}

const struct block_kind delta_block = {carve_tensors, forward, backward};
