#include "model/pass/pass.h"

#include "model/layers/layer.h"
#include "model/pass/stretches.h"

#include <stdlib.h>

#define SMALLEST_CHUNK 64 /* rows; with fewer, reading the weights would cost more than using them */

static void carve_chunk(struct pass *pass, struct carver *device, struct carver *host)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    struct chunk *chunk = &pass->chunk;
    int ranks = communicator_size(model->replica), vocabulary = model->config.vocab_size;
    size_t cells = (size_t)batch->output_cells;
    /* The cuts of a chunk decide the order of a gradient's sums, so they follow the shape and never free memory. */
    int rows = MAX((int)(model->device->chunk_logits / (size_t)CEIL_DIV(vocabulary, batch->draws ? 1 : ranks)),
                   SMALLEST_CHUNK);
    rows = chunk->capacity = MAX(MIN(rows, batch->output_rows), 1);
    chunk->hidden = carve_rows(device, rows, model->config.hidden_size);
    chunk->normed = carve_rows(device, rows, model->config.hidden_size);
    chunk->low = carve_rows(device, rows, pass->low_stride);
    chunk->logits = carve_rows(device, rows, pass_outputs_of(pass, PROJECTION_UNEMBED));
    chunk->all_logits = batch->draws && ranks > 1 ? carve_rows(device, rows, vocabulary) : chunk->logits;
    chunk->draw_scratch = carve_rows(device, batch->draws ? rows : 0, vocabulary);
    chunk->totals = carve(device, 2 * (size_t)rows * (size_t)ranks + cells, sizeof(float));
    chunk->log_sums = carve_rows(device, rows, 1);
    chunk->logprobs = carve(device, cells, sizeof(float));
    chunk->asked = carve(host, cells, sizeof *chunk->asked);
    chunk->slopes = carve(host, batch->backward ? cells : 0, sizeof *chunk->slopes);
    chunk->fetched = carve(host, cells, sizeof *chunk->fetched);
    chunk->tokens = carve(host, cells, sizeof *chunk->tokens);
}

/* Every block's scratch starts at the same place, and so do the activations of the layers that are recomputed. */
static void carve_layers(struct pass *pass, struct carver *device, struct carver *host)
{
    int count = pass->model->config.layers;
    struct layer unused;
    pass->layers = carve(host, (size_t)count, sizeof *pass->layers);
    size_t scratch_size = 0;
    for (int i = 0; i < count; i++)
        if (i == 0 || pass->model->config.blocks[i] != pass->model->config.blocks[i - 1])
            scratch_size = MAX(scratch_size, layer_carve(&unused, pass, i, &(struct carver){0}, NULL));
    char *scratch = carve(device, scratch_size, 1);
    for (size_t shared = device->used, i = 0; i < (size_t)count; i++) {
        struct carver kept = {device->base, (int)i <= count - pass->kept ? shared : device->used};
        layer_carve(pass->layers ? &pass->layers[i] : &unused, pass, (int)i, &kept, scratch);
        device->used = MAX(device->used, kept.used);
    }
}

/* Rows, or places of experts. */
static size_t low_floats(const struct pass *pass)
{
    return (size_t)pass->batch->rows * (size_t)MAX(pass->model->config.chosen_experts, 1) * (size_t)pass->low_stride;
}

static void carve_pass(struct pass *pass, struct carver *device, struct carver *host)
{
    const struct model_config *config = &pass->model->config;
    const struct batch *batch = pass->batch;
    pass->spans = carve(host, (size_t)batch->rows, sizeof *pass->spans);
    pass->recurrence = config->delta_heads ? stretches_make(batch, host) : (struct recurrence){0};
    pass->stream = carve(host, (size_t)config->layers + 1, sizeof *pass->stream);
    float *stream = NULL;
    for (int i = 0; i <= config->layers; i++) {
        if (i == 0 || batch->deep_backward)
            stream = carve_rows(device, batch->rows, config->hidden_size);
        if (pass->stream)
            pass->stream[i] = stream;
    }
    pass->angles = carve_rows(device, batch->rows, config->rope_size);
    pass->normed = carve_rows(device, batch->rows, config->hidden_size);
    pass->branch = carve_rows(device, batch->rows, config->hidden_size);
    pass->dstream = carve_rows(device, batch->backward ? batch->rows : 0, config->hidden_size);
    pass->dlow = carve(device, batch->backward ? low_floats(pass) : 0, sizeof(float));
    carve_layers(pass, device, host);
    carve_chunk(pass, device, host);
}

/* Recomputing a layer gives the same bits as keeping it, so this may follow each host's memory. */
static int layers_to_keep(struct pass *pass)
{
    const struct model *model = pass->model;
    if (!pass->batch->deep_backward)
        return 1;
    struct carver kept = {0};
    struct layer unused;
    int count = 0;
    for (; count < model->config.layers; count++) {
        layer_carve(&unused, pass, model->config.layers - 1 - count, &kept, NULL);
        if (kept.used > model->activation_budget)
            break;
    }
    return collective_minimum(model->replica, MAX(count, 1));
}

static struct demand demand_of(const struct pass *pass)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    size_t pages = batch->cache ? CEIL_DIV((size_t)pass->context, KV_PAGE) : 0;
    struct demand demand = {
        .entries = (size_t)batch->rows + (size_t)batch->output_cells + (size_t)batch->segment_count * (1 + pages),
        .lows = low_floats(pass),
    };
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        demand.width = MAX(demand.width, pass_outputs_of(pass, p) + model->slice.projections[p].inputs.count);
    return demand;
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
    for (int i = 0; i < batch->segment_count; i++)
        pass->context = MAX(pass->context, batch->segments[i].position + batch->segments[i].rows);
    pass->kept = layers_to_keep(pass);

    struct carver device = {0}, host = {0};
    carve_pass(pass, &device, &host);
    struct demand demand = demand_of(pass);
    bool ok = model->device->reserve(model->device, &demand, err) && reserve(model, device.used, host.used, err);
    if (!collective_agree(model->replica, ok, err))
        return fail_within(err, "a pass over %d tokens", batch->rows);
    carve_pass(pass, &(struct carver){.base = model->on_device.memory},
               &(struct carver){.base = model->on_host.memory});
    return true;
}

struct linear pass_linear(struct pass *pass, int layer, enum projection projection, const int *index, int rows,
                          const float *x, float *low)
{
    const struct layer_weights *weights = &pass->model->weights.layers[layer];
    struct linear op = {
        .weight = &weights->matrices[projection],
        .bias = weights->biases[projection],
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
