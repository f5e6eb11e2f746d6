#include "model/pass/pass.h"

#include "base/memory.h"

#include <stdlib.h>

#define ALIGNMENT 64
#define CHUNK_LOGITS (12 * MIB) /* floats */
#define SMALLEST_CHUNK 64       /* rows; with fewer, reading the weights would cost more than using them */

/* Hands out consecutive parts of a block of memory. Without a block, it only adds up their sizes. */
struct carver {
    char *base;
    size_t used;
};

static void *carve(struct carver *carver, size_t count, size_t size)
{
    size_t start = carver->used;
    carver->used += ROUND_UP(count * size, ALIGNMENT);
    return carver->base ? carver->base + start : NULL;
}

static float *carve_rows(struct carver *carver, int rows, int width)
{
    return carve(carver, (size_t)rows * (size_t)width, sizeof(float));
}

static int width_of(const struct pass *pass, enum projection projection)
{
    return pass->model->slice.projections[projection].outputs.count;
}

static struct activations carve_activations(const struct pass *pass, struct carver *device)
{
    const struct model *model = pass->model;
    int rows = pass->batch->rows;
    struct activations layer;
    layer.q = carve_rows(device, rows, width_of(pass, PROJECTION_Q));
    layer.k = carve_rows(device, rows, width_of(pass, PROJECTION_K));
    layer.v = carve_rows(device, rows, width_of(pass, PROJECTION_V));
    layer.raw_q = model->config.head_norms ? carve_rows(device, rows, width_of(pass, PROJECTION_Q)) : layer.q;
    layer.raw_k = model->config.head_norms ? carve_rows(device, rows, width_of(pass, PROJECTION_K)) : layer.k;
    layer.attended = carve_rows(device, rows, width_of(pass, PROJECTION_Q));
    layer.log_sums = carve_rows(device, rows, model->slice.heads.queries);
    layer.middle = carve_rows(device, rows, model->config.hidden_size);
    layer.gate = carve_rows(device, rows, width_of(pass, PROJECTION_GATE));
    layer.up = carve_rows(device, rows, width_of(pass, PROJECTION_UP));
    for (enum projection p = 0; p < LAYER_PROJECTIONS; p++)
        layer.low[p] = carve_rows(device, rows, pass->low_stride);
    return layer;
}

static void carve_chunk(struct pass *pass, struct carver *device, struct carver *host)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    struct chunk *chunk = &pass->chunk;
    int ranks = communicator_size(model->replica), vocabulary = model->config.vocab_size;
    /* The cuts of a chunk decide the order of a gradient's sums, so they follow the shape and never free memory. */
    int rows = MAX((int)(CHUNK_LOGITS / (size_t)CEIL_DIV(vocabulary, batch->draws ? 1 : ranks)), SMALLEST_CHUNK);
    rows = chunk->capacity = MAX(MIN(rows, batch->output_rows), 1);
    chunk->hidden = carve_rows(device, rows, model->config.hidden_size);
    chunk->normed = carve_rows(device, rows, model->config.hidden_size);
    chunk->low = carve_rows(device, rows, pass->low_stride);
    chunk->logits = carve_rows(device, rows, width_of(pass, PROJECTION_UNEMBED));
    chunk->all_logits = batch->draws && ranks > 1 ? carve_rows(device, rows, vocabulary) : chunk->logits;
    chunk->draw_scratch = carve_rows(device, batch->draws ? rows : 0, vocabulary);
    chunk->sums = carve(host, (size_t)rows, sizeof *chunk->sums);
    chunk->all_sums = carve(host, (size_t)rows * (size_t)ranks, sizeof *chunk->all_sums);
    chunk->log_sums = carve(host, (size_t)rows, sizeof *chunk->log_sums);
    chunk->slopes = carve(host, (size_t)rows, sizeof *chunk->slopes);
    chunk->cells = carve(host, (size_t)batch->output_cells, sizeof *chunk->cells);
    chunk->asked = carve(host, (size_t)batch->output_cells, sizeof *chunk->asked);
    chunk->values = carve(host, (size_t)batch->output_cells, sizeof *chunk->values);
    chunk->tokens = carve(host, (size_t)batch->output_cells, sizeof *chunk->tokens);
}

static void carve_gradients(struct pass *pass, struct carver *device)
{
    int rows = pass->batch->backward ? pass->batch->rows : 0;
    pass->dstream = carve_rows(device, rows, pass->model->config.hidden_size);
    pass->dq = carve_rows(device, rows, width_of(pass, PROJECTION_Q));
    pass->dk = carve_rows(device, rows, width_of(pass, PROJECTION_K));
    pass->dv = carve_rows(device, rows, width_of(pass, PROJECTION_V));
    pass->dattended = carve_rows(device, rows, width_of(pass, PROJECTION_Q));
    pass->dswiglu = carve_rows(device, rows, width_of(pass, PROJECTION_UP));
    pass->dlow = carve_rows(device, rows, pass->low_stride);
}

static void carve_pass(struct pass *pass, struct carver *device, struct carver *host)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    int rows = batch->rows, hidden = model->config.hidden_size, context = 0;
    for (int i = 0; i < batch->segment_count; i++)
        context = MAX(context, batch->segments[i].position + batch->segments[i].rows);

    pass->spans = carve(host, (size_t)rows, sizeof *pass->spans);
    pass->activations = carve(host, (size_t)pass->kept, sizeof *pass->activations);
    pass->stream = carve(host, (size_t)model->config.layers + 1, sizeof *pass->stream);
    for (int i = 0; i < pass->kept; i++) {
        struct activations layer = carve_activations(pass, device);
        if (pass->activations)
            pass->activations[i] = layer;
    }
    float *stream = NULL;
    for (int i = 0; i <= model->config.layers; i++) {
        if (i == 0 || batch->deep_backward)
            stream = carve_rows(device, rows, hidden);
        if (pass->stream)
            pass->stream[i] = stream;
    }
    pass->angles = carve_rows(device, rows, model->config.head_size);
    pass->normed = carve_rows(device, rows, hidden);
    pass->swiglu = carve_rows(device, rows, width_of(pass, PROJECTION_UP));
    pass->branch = carve_rows(device, rows, hidden);
    pass->attention_workspace = carve(
        device,
        model->device->attention_workspace(model->device, &model->slice.heads, rows, context, batch->deep_backward), 1);
    carve_chunk(pass, device, host);
    carve_gradients(pass, device);
}

/* Recomputing a layer gives the same bits as keeping it, so this may follow each host's memory. */
static int layers_to_keep(const struct pass *pass)
{
    const struct model *model = pass->model;
    if (!pass->batch->deep_backward)
        return 1;
    struct carver layer = {0};
    carve_activations(pass, &layer);
    size_t fitting = MIN(model->activation_budget / MAX(layer.used, 1), (size_t)model->config.layers);
    return collective_minimum(model->replica, MAX((int)fitting, 1));
}

static bool reserve(struct model *model, size_t device_size, size_t host_size, struct error *err)
{
    if (model->on_device.size < device_size) {
        model->device->release(model->device, model->on_device.memory);
        model->on_device.memory = model->device->allocate(model->device, device_size, err);
        model->on_device.size = model->on_device.memory ? device_size : 0;
    }
    if (model->on_host.size < host_size) {
        free(model->on_host.memory);
        model->on_host.memory = memory_new(host_size, 1, err);
        model->on_host.size = model->on_host.memory ? host_size : 0;
    }
    return model->on_device.memory && model->on_host.memory;
}

bool pass_begin(struct pass *pass, struct model *model, const struct batch *batch, struct error *err)
{
    *pass = (struct pass){.model = model, .batch = batch};
    for (int row = 0; row < batch->rows; row++)
        if (batch->adapters[row])
            pass->low_stride = MAX(pass->low_stride, batch->adapters[row]->config.rank);
    pass->kept = layers_to_keep(pass);

    struct carver device = {0}, host = {0};
    carve_pass(pass, &device, &host);
    if (!collective_agree(model->replica, reserve(model, device.used, host.used, err), err))
        return fail_within(err, "a pass over %d tokens", batch->rows);
    carve_pass(pass, &(struct carver){.base = model->on_device.memory},
               &(struct carver){.base = model->on_host.memory});
    return true;
}

struct linear pass_linear(struct pass *pass, int layer, enum projection projection, const int *index, int rows,
                          const float *x, float *low)
{
    const struct weights *weights = &pass->model->weights;
    bool in_layer = projection != PROJECTION_UNEMBED;
    struct linear op = {
        .weight = in_layer ? &weights->layers[layer].matrices[projection] : &weights->unembedding,
        .bias = in_layer ? weights->layers[layer].biases[projection] : NULL,
        .spans = pass->spans,
        .rows = rows,
        .x = x,
        .low = low,
        .low_stride = pass->low_stride,
    };
    for (int first = 0, end; first < rows; first = end) {
        const struct adapter *adapter = pass->batch->adapters[index ? index[first] : first];
        for (end = first + 1; end < rows && pass->batch->adapters[index ? index[end] : end] == adapter;)
            end++;
        if (!adapter || !lora_trains(&adapter->config, projection))
            continue;
        struct lora_span *span = &pass->spans[op.span_count++];
        *span = adapter_span(adapter, &pass->model->slice, layer, projection);
        span->first_row = first;
        span->rows = end - first;
    }
    return op;
}
