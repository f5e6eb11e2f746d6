#include "model/lora/adapter.h"

#include "base/memory.h"
#include "base/progress.h"
#include "base/random.h"
#include "model/memory/bump_allocator.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

bool lora_check(const struct lora_config *config, struct error *err)
{
    if (config->rank < 1 || config->rank > LORA_MAX_RANK)
        return fail(err, ERROR_USER, "the LoRA rank must be from 1 to %d, not %d", LORA_MAX_RANK, config->rank);
    return config->train_attention || config->train_mlp || config->train_unembed ||
           fail(err, ERROR_USER, "at least one of train_attn, train_mlp and train_unembed must be true");
}

/* Gated DeltaNet counts as attention, and experts count as the MLP. */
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

struct factor_shape lora_shape(const struct shard *unsharded, enum projection projection, bool is_b)
{
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct matrix_shard *shape = &unsharded->projections[projection];
    return (struct factor_shape){kind->per_expert && is_b != kind->row_parallel ? (size_t)unsharded->experts.count : 1,
                                 (size_t)(is_b ? shape->outputs.count : shape->inputs.count)};
}

static size_t factor_floats(const struct lora_config *config, struct factor_shape shape)
{
    return shape.copies * (size_t)config->rank * shape.width;
}

/* Returns the number of parameters, and sets where each projection's begin unless `starts` is NULL. */
static size_t lay_out(const struct model_config *model, const struct lora_config *config,
                      size_t starts[][PROJECTION_COUNT])
{
    struct shard unsharded = config_unsharded(model);
    size_t count = 0;
    for (int layer = 0; layer <= model->layers; layer++) {
        for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
            if (starts)
                starts[layer][p] = count;
            if (lora_covers(model, config, layer, p))
                count += factor_floats(config, lora_shape(&unsharded, p, false)) +
                         factor_floats(config, lora_shape(&unsharded, p, true));
        }
    }
    return count;
}

size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config)
{
    return lay_out(model, config, NULL);
}

/* Points the adapter's device arrays into `memory`, and returns their size in bytes. With NULL, it only measures. */
static size_t place_arrays(struct adapter *adapter, int layers, enum dtype activations, char *memory)
{
    struct bump_allocator allocator = {memory};
    adapter->arrays =
        bump_alloc(&allocator, (adapter->trainable ? ADAPTER_ARRAYS : 1) * adapter->parameter_count, sizeof(float));
    adapter->compute_weights = activations == DTYPE_F32
                                   ? adapter->arrays
                                   : bump_alloc(&allocator, adapter->parameter_count, dtype_size(activations));
    adapter->loras = bump_alloc(&allocator, (size_t)adapter_lora_index(layers + 1, 0), sizeof(struct lora));
    return allocator.used;
}

size_t adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                      enum dtype activations)
{
    struct adapter measured = {.trainable = trainable, .parameter_count = lora_parameter_count(model, config)};
    return place_arrays(&measured, model->layers, activations, NULL);
}

/* Returns this rank's view, limited to `columns` and to its own experts, of the factor that begins at parameter
 * `start`. */
static struct factor factor_at(const struct adapter *adapter, size_t start, struct factor_shape shape,
                               struct range columns)
{
    size_t expert_stride = shape.copies > 1 ? (size_t)adapter->config.rank * shape.width : 0;
    start += (size_t)adapter->model->shard.experts.first * expert_stride + (size_t)columns.first;
    return (struct factor){(const char *)adapter->compute_weights + start * dtype_size(adapter->device->activations),
                           adapter->trainable ? adapter_array(adapter, ADAPTER_GRADIENT) + start : NULL, shape.width,
                           expert_stride};
}

static void upload_loras(const struct adapter *adapter)
{
    const struct model *model = adapter->model;
    for (int layer = 0; layer <= model->config.layers; layer++) {
        struct lora loras[PROJECTION_COUNT] = {0};
        for (enum projection p = 0; p < PROJECTION_COUNT; p++) {
            const struct factor_shape *shapes = adapter->shapes[p];
            const struct matrix_shard *shard = &model->shard.projections[p];
            size_t start = adapter->starts[layer][p], b_start = start + factor_floats(&adapter->config, shapes[0]);
            if (lora_covers(&model->config, &adapter->config, layer, p))
                loras[p] = (struct lora){factor_at(adapter, start, shapes[0], shard->inputs),
                                         factor_at(adapter, b_start, shapes[1], shard->outputs)};
        }
        adapter->device->upload(adapter->device, adapter->loras + adapter_lora_index(layer, 0), loras, sizeof loras);
    }
}

struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable, struct error *err)
{
    struct adapter *adapter =
        memory_new(1, sizeof *adapter + ((size_t)model->config.layers + 1) * sizeof adapter->starts[0], err);
    if (!collective_agree(model->replica, adapter != NULL, err) || !adapter) {
        free(adapter);
        return NULL;
    }
    struct shard unsharded = config_unsharded(&model->config);
    *adapter = (struct adapter){*config, model, model->device, trainable};
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        for (int is_b = 0; is_b < 2; is_b++)
            adapter->shapes[p][is_b] = lora_shape(&unsharded, p, is_b);
    adapter->parameter_count = lay_out(&model->config, config, adapter->starts);
    adapter->size = adapter_memory(&model->config, config, trainable, model->device->activations);
    char *memory = memory_pool_add_adapter(&model->pool, adapter->size, err);
    if (!memory) {
        free(adapter);
        error_wrap(err, "%s of LoRA rank %d", trainable ? "a run" : "a sampler", config->rank);
        return NULL;
    }
    place_arrays(adapter, model->config.layers, model->device->activations, memory);
    upload_loras(adapter);
    return adapter;
}

void adapter_destroy(struct adapter *adapter)
{
    if (adapter)
        memory_pool_remove_adapter(&adapter->model->pool, adapter->arrays, adapter->size);
    free(adapter);
}

void adapter_update_compute_weights(struct adapter *adapter)
{
    if (adapter->compute_weights != adapter->arrays)
        adapter->device->rows.round(adapter->device, adapter->compute_weights, adapter->arrays,
                                    adapter->parameter_count);
}

void adapter_note_overwritten(struct adapter *adapter)
{
    adapter->bounds = (struct adapter_bounds){INFINITY, INFINITY, INFINITY};
    adapter_update_compute_weights(adapter);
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
        progress_advance();
    }
}

void adapter_randomize(struct adapter *adapter, uint64_t seed)
{
    const struct model_config *model = &adapter->model->config;
    for (int layer = 0; layer <= model->layers; layer++)
        for (enum projection p = 0; p < PROJECTION_COUNT; p++)
            if (lora_covers(model, &adapter->config, layer, p))
                randomize_factor(adapter, layer, p, seed);
    adapter->bounds.weights = MAX(adapter->bounds.weights, 1);
    adapter_update_compute_weights(adapter);
}
