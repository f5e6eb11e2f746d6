#include "model/lora/adapter.h"

#include "base/memory.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

bool lora_check(const struct lora_config *config, struct error *err)
{
    if (config->rank < 1 || config->rank > LORA_MAX_RANK)
        return fail(err, ERROR_USER, "the LoRA rank must be from 1 to %d, not %d", LORA_MAX_RANK, config->rank);
    return config->train_attention || config->train_mlp || config->train_unembed ||
           fail(err, ERROR_USER, "at least one of train_attn, train_mlp and train_unembed must be true");
}

bool lora_trains(const struct lora_config *config, enum projection projection)
{
    return projection <= PROJECTION_O      ? config->train_attention
           : projection <= PROJECTION_DOWN ? config->train_mlp
                                           : config->train_unembed;
}

struct adapter_layout adapter_layout(const struct model_config *model, const struct lora_config *config)
{
    struct slice whole = config_whole(model);
    struct adapter_layout layout = {0};
    for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
        if (p == PROJECTION_UNEMBED) {
            layout.layer_size = layout.count;
            layout.count *= (size_t)model->layers;
        }
        if (!lora_trains(config, p))
            continue;
        layout.inputs[p] = (size_t)whole.projections[p].inputs.count;
        layout.outputs[p] = (size_t)whole.projections[p].outputs.count;
        layout.a[p] = layout.count;
        layout.b[p] = layout.a[p] + (size_t)config->rank * layout.inputs[p];
        layout.count = layout.b[p] + (size_t)config->rank * layout.outputs[p];
    }
    return layout;
}

struct adapter *adapter_create(struct device *device, const struct model_config *model,
                               const struct lora_config *config, bool trainable, struct error *err)
{
    struct adapter *adapter = memory_new(1, sizeof *adapter, err);
    if (!adapter)
        return NULL;
    *adapter = (struct adapter){*config, adapter_layout(model, config), device, trainable, NULL};
    adapter->arrays =
        device->allocate(device, (trainable ? ADAPTER_ARRAYS : 1) * adapter->layout.count * sizeof(float), err);
    if (adapter->arrays)
        return adapter;
    free(adapter);
    return NULL;
}

void adapter_destroy(struct adapter *adapter)
{
    if (adapter)
        adapter->device->release(adapter->device, adapter->arrays);
    free(adapter);
}

static size_t layer_start(const struct adapter *adapter, int layer, enum projection projection)
{
    return projection == PROJECTION_UNEMBED ? 0 : (size_t)layer * adapter->layout.layer_size;
}

static void randomize_factor(struct adapter *adapter, int layer, enum projection projection, uint64_t seed)
{
    const struct adapter_layout *layout = &adapter->layout;
    uint64_t stream = random_at(random_at(seed, (uint64_t)layer), projection);
    size_t count = (size_t)adapter->config.rank * layout->inputs[projection];
    double bound = 1 / sqrt((double)layout->inputs[projection]);
    float *a = adapter->arrays + layer_start(adapter, layer, projection) + layout->a[projection];
    float chunk[4096];
    for (size_t first = 0; first < count; first += COUNT_OF(chunk)) {
        size_t size = MIN(count - first, COUNT_OF(chunk));
        for (size_t i = 0; i < size; i++)
            chunk[i] = (float)(bound * (2 * random_unit(stream, first + i) - 1));
        adapter->device->upload(adapter->device, a + first, chunk, size * sizeof *chunk);
    }
}

void adapter_randomize(struct adapter *adapter, const struct model_config *model, uint64_t seed)
{
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        for (int layer = 0; lora_trains(&adapter->config, p) && layer < (p == PROJECTION_UNEMBED ? 1 : model->layers);
             layer++)
            randomize_factor(adapter, layer, p, seed);
}

static struct factor factor_at(const struct adapter *adapter, size_t offset, size_t stride)
{
    return (struct factor){adapter->arrays + offset,
                           adapter->trainable ? adapter_array(adapter, ADAPTER_GRADIENT) + offset : NULL, stride};
}

struct lora_span adapter_span(const struct adapter *adapter, const struct slice *slice, int layer,
                              enum projection projection)
{
    const struct adapter_layout *layout = &adapter->layout;
    const struct matrix_slice *part = &slice->projections[projection];
    size_t start = layer_start(adapter, layer, projection);
    return (struct lora_span){
        .rank = adapter->config.rank,
        .scale = (float)LORA_ALPHA / (float)adapter->config.rank,
        .a = factor_at(adapter, start + layout->a[projection] + (size_t)part->inputs.first, layout->inputs[projection]),
        .b = factor_at(adapter, start + layout->b[projection] + (size_t)part->outputs.first,
                       layout->outputs[projection]),
    };
}
