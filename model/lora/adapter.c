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
    const struct projection_kind *kind = &projection_kinds[projection];
    return !kind->frozen && (kind->block == BLOCK_OUTPUT  ? config->train_unembed
                             : kind->block <= BLOCK_DELTA ? config->train_attention
                                                          : config->train_mlp);
}

bool lora_covers(const struct model_config *model, const struct lora_config *config, int layer,
                 enum projection projection)
{
    return config_has(model, layer, projection_kinds[projection].block) && lora_trains(config, projection);
}

struct factor_shape lora_shape(const struct slice *whole, enum projection projection, bool is_b)
{
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct matrix_slice *shape = &whole->projections[projection];
    return (struct factor_shape){kind->per_expert && is_b != kind->closes ? (size_t)whole->experts.count : 1,
                                 (size_t)(is_b ? shape->outputs.count : shape->inputs.count)};
}

static size_t factor_floats(const struct lora_config *config, struct factor_shape shape)
{
    return shape.copies * (size_t)config->rank * shape.width;
}

/* Returns the count. `starts` may be NULL. */
static size_t lay_out(const struct model_config *model, const struct lora_config *config,
                      size_t starts[][PROJECTION_COUNT])
{
    struct slice whole = config_whole(model);
    size_t count = 0;
    for (int layer = 0; layer <= model->layers; layer++) {
        for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
            if (starts)
                starts[layer][p] = count;
            if (lora_covers(model, config, layer, p))
                count += factor_floats(config, lora_shape(&whole, p, false)) +
                         factor_floats(config, lora_shape(&whole, p, true));
        }
    }
    return count;
}

size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config)
{
    return lay_out(model, config, NULL);
}

struct adapter *adapter_create(struct device *device, const struct model_config *model,
                               const struct lora_config *config, bool trainable, struct error *err)
{
    struct adapter *adapter =
        memory_new(1, sizeof *adapter + ((size_t)model->layers + 1) * sizeof adapter->starts[0], err);
    if (!adapter)
        return NULL;
    struct slice whole = config_whole(model);
    *adapter = (struct adapter){*config, device, trainable};
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        for (int is_b = 0; is_b < 2; is_b++)
            adapter->shapes[p][is_b] = lora_shape(&whole, p, is_b);
    adapter->count = lay_out(model, config, adapter->starts);
    adapter->arrays = device->allocate(device, (trainable ? ADAPTER_ARRAYS : 1) * adapter->count * sizeof(float), err);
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

static void randomize_factor(struct adapter *adapter, int layer, enum projection projection, uint64_t seed)
{
    uint64_t stream = random_at(random_at(seed, (uint64_t)layer), projection);
    size_t count = factor_floats(&adapter->config, adapter->shapes[projection][0]);
    double bound = 1 / sqrt((double)adapter->shapes[projection][0].width);
    float *a = adapter->arrays + adapter->starts[layer][projection];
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
    for (int layer = 0; layer <= model->layers; layer++)
        for (enum projection p = 0; p < PROJECTION_COUNT; p++)
            if (lora_covers(model, &adapter->config, layer, p))
                randomize_factor(adapter, layer, p, seed);
}

static struct factor factor_at(const struct adapter *adapter, size_t start, struct factor_shape shape,
                               struct range columns, struct range experts)
{
    size_t expert_stride = shape.copies > 1 ? (size_t)adapter->config.rank * shape.width : 0;
    start += (size_t)experts.first * expert_stride + (size_t)columns.first;
    return (struct factor){adapter->arrays + start,
                           adapter->trainable ? adapter_array(adapter, ADAPTER_GRADIENT) + start : NULL, shape.width,
                           expert_stride};
}

struct lora_span adapter_span(const struct adapter *adapter, const struct slice *slice, int layer,
                              enum projection projection)
{
    const struct factor_shape *shapes = adapter->shapes[projection];
    const struct matrix_slice *part = &slice->projections[projection];
    size_t start = adapter->starts[layer][projection];
    return (struct lora_span){
        .rank = adapter->config.rank,
        .scale = (float)LORA_ALPHA / (float)adapter->config.rank,
        .a = factor_at(adapter, start, shapes[0], part->inputs, slice->experts),
        .b = factor_at(adapter, start + factor_floats(&adapter->config, shapes[0]), shapes[1], part->outputs,
                       slice->experts),
    };
}
