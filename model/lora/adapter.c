#include "model/lora/adapter.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/text.h"
#include "model/block_kind.h"
#include "model/memory/bump_allocator.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

static size_t factor_floats(const struct lora_config *config, struct factor_shape shape)
{
    return shape.copies * (size_t)config->rank * shape.width;
}

/* Returns the number of parameters, and sets where each projection's begin unless `starts` is NULL. */
static size_t lay_out(const struct model_config *model, const struct shard *shard, const struct lora_config *config,
                      size_t *starts)
{
    size_t count = 0;
    for (struct tensor_cursor at = {0}; lora_next_projection(model, shard, config, &at);) {
        if (starts)
            starts[at.slot] = count;
        count += factor_floats(config, lora_shape(at.spec, false)) + factor_floats(config, lora_shape(at.spec, true));
    }
    return count;
}

static size_t arrays_size(const struct adapter *adapter)
{
    return (adapter->trainable ? ADAPTER_GRADIENT : 1) * adapter->parameter_count * sizeof(float);
}

/* Points the adapter's device arrays into `memory`, and returns their size in bytes. With NULL, it only measures. */
static size_t place_arrays(struct adapter *adapter, size_t slots, enum dtype activations, char *memory)
{
    struct bump_allocator allocator = {memory};
    if (!adapter->offloaded)
        adapter->arrays = bump_alloc(&allocator, arrays_size(adapter), 1);
    if (adapter->trainable)
        adapter->gradient = bump_alloc(&allocator, adapter->parameter_count, sizeof(float));
    adapter->compute_weights = activations == DTYPE_F32
                                   ? adapter->arrays
                                   : bump_alloc(&allocator, adapter->parameter_count, dtype_size(activations));
    adapter->loras = bump_alloc(&allocator, slots, sizeof(struct lora));
    return allocator.used;
}

static bool is_offloaded(size_t parameter_count, enum dtype activations, size_t offload_above)
{
    struct adapter run = {.trainable = true, .parameter_count = parameter_count};
    return offload_above > 0 && place_arrays(&run, 0, activations, NULL) > offload_above;
}

struct adapter_memory adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                                     const struct adapter_target *target)
{
    struct shard whole = config_unsharded(model);
    struct adapter measured = {.trainable = trainable,
                               .parameter_count = lora_largest_share(model, config, target->ranks, target->stages)};
    measured.offloaded = is_offloaded(measured.parameter_count, target->activations, target->offload_above);
    return (struct adapter_memory){place_arrays(&measured, shard_slot_count(model, &whole), target->activations, NULL),
                                   measured.offloaded ? arrays_size(&measured) : 0, arrays_size(&measured)};
}

/* Returns this rank's view, limited to its own columns and experts, of a projection's factor A or B. */
static struct factor factor_of(const struct adapter *adapter, const struct tensor_cursor *at, bool is_b)
{
    const struct tensor_spec *spec = at->spec;
    struct factor_shape shape = lora_shape(spec, is_b);
    size_t expert_stride = shape.copies > 1 ? (size_t)adapter->config.rank * shape.width : 0;
    size_t start = adapter->starts[at->slot] + (is_b ? factor_floats(&adapter->config, lora_shape(spec, false)) : 0) +
                   (size_t)spec->local_experts.first * expert_stride +
                   (size_t)(is_b ? spec->shard.outputs.first : spec->shard.inputs.first);
    return (struct factor){(const char *)adapter->compute_weights + start * dtype_size(adapter->device->activations),
                           adapter->trainable ? adapter->gradient + start : NULL, shape.width, expert_stride};
}

static void upload_loras(const struct adapter *adapter)
{
    const struct model *model = adapter->model;
    for (int layer = 0; layer <= model->config.layers; layer++) {
        struct lora loras[MAX_BLOCKS * MAX_BLOCK_TENSORS] = {0};
        int first = shard_slot(&model->shard, layer, 0, 0);
        for (struct tensor_cursor at = {layer};
             shard_next_tensor(&model->config, &model->shard, &at) && at.layer == layer;)
            if (lora_trains(&adapter->config, at.spec))
                loras[at.slot - first] = (struct lora){factor_of(adapter, &at, false), factor_of(adapter, &at, true)};
        adapter->device->upload(adapter->device, adapter->loras + first, loras,
                                (size_t)model->shard.slots_per_layer * sizeof *loras);
    }
}

/* Collective. If it fails, what it has allocated is left for adapter_destroy. */
static bool allocate_arrays(struct adapter *adapter, size_t slots, struct error *err)
{
    struct model *model = adapter->model;
    struct device *device = adapter->device;
    adapter->offloaded = is_offloaded(adapter->parameter_count, device->activations, model->limits.offload_above);
    adapter->size = place_arrays(adapter, slots, device->activations, NULL);
    adapter->memory = memory_pool_add_adapter(&model->pool, adapter->size, err);
    if (!adapter->memory)
        return false;
    place_arrays(adapter, slots, device->activations, adapter->memory);
    if (!adapter->offloaded)
        return true;
    adapter->arrays = device->allocate_mapped(device, arrays_size(adapter), err);
    return collective_agree(model->replica, adapter->arrays != NULL, err);
}

struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable, struct error *err)
{
    size_t slots = shard_slot_count(&model->config, &model->shard);
    struct adapter *adapter = memory_new(1, sizeof *adapter + slots * sizeof adapter->starts[0], err);
    if (!collective_agree(model->replica, adapter != NULL, err) || !adapter) {
        free(adapter);
        return NULL;
    }
    *adapter = (struct adapter){*config, model, model->device, trainable};
    struct shard whole = config_unsharded(&model->config);
    adapter->parameter_count = lay_out(&model->config, &whole, config, adapter->starts);
    if (!allocate_arrays(adapter, slots, err)) {
        adapter_destroy(adapter);
        error_wrap(err, "%s of LoRA rank %d", trainable ? "a run" : "a sampler", config->rank);
        return NULL;
    }
    if (adapter->offloaded && trainable && model->shard.rank == 0)
        log_info("a run of LoRA rank %d is large for the GPU, so %s of it are kept in host memory", config->rank,
                 text_size((double)arrays_size(adapter)).text);
    upload_loras(adapter);
    return adapter;
}

void adapter_destroy(struct adapter *adapter)
{
    if (adapter && adapter->offloaded)
        adapter->device->release_mapped(adapter->device, adapter->arrays);
    if (adapter && adapter->memory)
        memory_pool_remove_adapter(&adapter->model->pool, adapter->memory, adapter->size);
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

static void randomize_factor(struct adapter *adapter, const struct tensor_cursor *at, uint64_t seed)
{
    int id = block_kind_of(&adapter->model->config, at->block)->first_tensor_id + at->index;
    uint64_t stream = random_at(random_at(seed, (uint64_t)at->layer), (uint64_t)id);
    struct factor_shape shape = lora_shape(at->spec, false);
    size_t count = factor_floats(&adapter->config, shape);
    double bound = 1 / sqrt((double)shape.width);
    float *a = adapter->arrays + adapter->starts[at->slot];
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
    const struct model *model = adapter->model;
    struct shard whole = config_unsharded(&model->config);
    for (struct tensor_cursor at = {0}; lora_next_projection(&model->config, &whole, &adapter->config, &at);)
        randomize_factor(adapter, &at, seed);
    adapter->bounds.weights = MAX(adapter->bounds.weights, 1);
    adapter_update_compute_weights(adapter);
}
