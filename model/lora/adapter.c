#include "model/lora/adapter.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/text.h"
#include "model/block_kind.h"
#include "model/memory/bump_allocator.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#define COPY_FLOATS (16 * MIB) /* that go to or from the host between two signs of progress */

/* Points the adapter's device arrays into `memory`, and returns their size in bytes. With NULL, it only measures. */
static size_t place_arrays(struct adapter *adapter, size_t slots, enum dtype activations, char *memory)
{
    struct bump_allocator allocator = {memory};
    if (!adapter->offloaded)
        adapter->arrays = bump_alloc(&allocator, adapter_arrays_size(adapter), 1);
    if (adapter->trainable)
        adapter->gradient = bump_alloc(&allocator, adapter->layout.count, sizeof(float));
    if (adapter->workspace_size > 0)
        adapter->workspace = bump_alloc(&allocator, adapter->workspace_size, 1);
    adapter->compute_weights = activations == DTYPE_F32
                                   ? adapter->arrays
                                   : bump_alloc(&allocator, adapter->layout.count, dtype_size(activations));
    adapter->loras = bump_alloc(&allocator, slots, sizeof(struct lora));
    return allocator.used;
}

struct adapter_memory adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                                     const struct adapter_target *target)
{
    const struct optimizer_kind *optimizer = optimizer_kind_of(config->optimizer);
    struct shard whole = config_unsharded(model);
    struct adapter largest = {
        .config = *config,
        .trainable = true,
        .layout.count = lora_largest_share(model, config, target->ranks, target->stages),
        .workspace_size = optimizer->workspace_size ? optimizer->workspace_size(model, config, target) : 0,
    };
    /* A sampler too is offloaded according to the size of a run. */
    largest.offloaded =
        target->offload_above > 0 && place_arrays(&largest, 0, target->activations, NULL) > target->offload_above;
    largest.trainable = trainable;
    largest.workspace_size = trainable ? largest.workspace_size : 0;
    size_t arrays = adapter_arrays_size(&largest);
    return (struct adapter_memory){place_arrays(&largest, shard_slot_count(model, &whole), target->activations, NULL),
                                   largest.offloaded ? arrays : 0, largest.workspace_size, arrays};
}

/* Returns the columns and experts of a matrix that this rank computes with. Of a shared matrix it may hold more. */
static struct factor factor_of(const struct adapter *adapter, const struct lora_matrix *matrix)
{
    const struct tensor_spec *spec = &adapter->model->shard.blocks[matrix->block].tensors[matrix->index];
    struct range columns = matrix->is_b ? spec->shard.outputs : spec->shard.inputs;
    size_t stride = (size_t)matrix->columns.count;
    size_t expert_stride = matrix->whole.copies > 1 ? (size_t)adapter->config.rank * stride : 0;
    size_t start = matrix->held.first + (size_t)(spec->local_experts.first - matrix->copies.first) * expert_stride +
                   (size_t)(columns.first - matrix->columns.first);
    return (struct factor){(const char *)adapter->compute_weights + start * dtype_size(adapter->device->activations),
                           adapter->trainable ? adapter->gradient + start : NULL, stride, expert_stride};
}

/* The slots of layers without matrices stay zero. */
static void upload_loras(const struct adapter *adapter)
{
    const struct shard *shard = &adapter->model->shard;
    const struct lora_matrix *matrix = adapter->layout.matrices, *end = matrix + adapter->layout.matrix_count;
    while (matrix < end) {
        struct lora loras[MAX_BLOCKS * MAX_BLOCK_TENSORS] = {0};
        int layer = matrix->layer, first = shard_slot(shard, layer, 0, 0);
        for (; matrix < end && matrix->layer == layer; matrix++) {
            struct lora *lora = &loras[shard_slot(shard, layer, matrix->block, matrix->index) - first];
            *(matrix->is_b ? &lora->b : &lora->a) = factor_of(adapter, matrix);
        }
        adapter->device->upload(adapter->device, adapter->loras + first, loras,
                                (size_t)shard->slots_per_layer * sizeof *loras);
    }
}

/* Collective. If it fails, what it has allocated is left for adapter_destroy. */
static bool allocate_arrays(struct adapter *adapter, struct error *err)
{
    struct model *model = adapter->model;
    struct device *device = adapter->device;
    const struct shard *shard = &model->shard;
    bool ok = lora_layout_make(&model->config, &adapter->config, shard, &adapter->arena, &adapter->layout, err);
    if (!collective_agree(model->replica, ok, err))
        return false;
    struct adapter_target target = {shard->ranks * shard->stages, shard->stages, device->activations,
                                    model->limits.offload_above};
    struct adapter_memory needed = adapter_memory(&model->config, &adapter->config, adapter->trainable, &target);
    adapter->offloaded = needed.offloaded > 0;
    adapter->size = needed.pool;
    adapter->workspace_size = needed.workspace;
    adapter->memory = memory_pool_add_adapter(&model->pool, adapter->size, err);
    if (!adapter->memory)
        return false;
    place_arrays(adapter, shard_slot_count(&model->config, shard), device->activations, adapter->memory);
    if (!adapter->offloaded)
        return true;
    adapter->arrays = device->allocate_mapped(device, adapter_arrays_size(adapter), err);
    return collective_agree(model->replica, adapter->arrays != NULL, err);
}

struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable, struct error *err)
{
    struct adapter *adapter = memory_new(1, sizeof *adapter, err);
    if (!collective_agree(model->replica, adapter != NULL, err) || !adapter) {
        free(adapter);
        return NULL;
    }
    *adapter = (struct adapter){*config, model, model->device, trainable};
    if (!allocate_arrays(adapter, err)) {
        adapter_destroy(adapter);
        error_wrap(err, "%s of LoRA rank %d", trainable ? "a run" : "a sampler", config->rank);
        return NULL;
    }
    if (adapter->offloaded && trainable && model->shard.rank == 0)
        log_info("a run of LoRA rank %d is large for the GPU, so %s of it are kept in host memory", config->rank,
                 text_size((double)adapter_arrays_size(adapter)).text);
    upload_loras(adapter);
    return adapter;
}

void adapter_destroy(struct adapter *adapter)
{
    if (!adapter)
        return;
    if (adapter->offloaded)
        adapter->device->release_mapped(adapter->device, adapter->arrays);
    if (adapter->memory)
        memory_pool_remove_adapter(&adapter->model->pool, adapter->memory, adapter->size);
    arena_free(&adapter->arena);
    free(adapter);
}

void adapter_update_compute_weights(struct adapter *adapter)
{
    if (adapter->compute_weights != adapter->arrays && adapter->layout.count > 0)
        adapter->device->rows.round(adapter->device, adapter->compute_weights, adapter->arrays, adapter->layout.count);
}

void adapter_note_overwritten(struct adapter *adapter)
{
    adapter->bounds = (struct adapter_bounds){INFINITY, INFINITY, INFINITY};
    adapter_update_compute_weights(adapter);
}

/* An element's value depends on its index in the whole matrix. */
static void randomize_matrix(struct adapter *adapter, const struct lora_matrix *matrix, uint64_t seed)
{
    int id = block_kind_of(&adapter->model->config, matrix->block)->first_tensor_id + matrix->index;
    uint64_t stream = random_at(random_at(seed, (uint64_t)matrix->layer), (uint64_t)id);
    double bound = 1 / sqrt((double)matrix->whole.width);
    size_t columns = (size_t)matrix->columns.count;
    float chunk[4096];
    for (size_t first = 0; first < matrix->held.count; first += COUNT_OF(chunk)) {
        size_t size = MIN(matrix->held.count - first, COUNT_OF(chunk));
        for (size_t i = 0; i < size;) {
            size_t index = lora_layout_whole_index(&adapter->layout, matrix, first + i);
            for (size_t row_end = MIN(i + columns - (first + i) % columns, size); i < row_end; i++)
                chunk[i] = (float)(bound * (2 * random_unit(stream, index++) - 1));
        }
        adapter->device->upload(adapter->device, adapter->arrays + matrix->held.first + first, chunk,
                                size * sizeof *chunk);
        progress_advance();
    }
}

void adapter_randomize(struct adapter *adapter, uint64_t seed)
{
    for (int i = 0; i < adapter->layout.matrix_count; i++)
        if (!adapter->layout.matrices[i].is_b)
            randomize_matrix(adapter, &adapter->layout.matrices[i], seed);
    adapter->bounds.weights = MAX(adapter->bounds.weights, 1);
    adapter_update_compute_weights(adapter);
}

/* `copy` is the device's upload or download. */
static void copy_floats(struct device *device, void (*copy)(struct device *, void *, const void *, size_t), float *to,
                        const float *from, size_t count)
{
    for (size_t done = 0; done < count; done += COPY_FLOATS) {
        copy(device, to + done, from + done, MIN(count - done, COPY_FLOATS) * sizeof *to);
        progress_advance();
    }
}

static float *adapter_array(const struct adapter *adapter, int array)
{
    return adapter->arrays + (size_t)array * adapter->layout.count;
}

void adapter_download(const struct adapter *adapter, int arrays, float *host)
{
    size_t owned = adapter->layout.owned_count;
    for (int array = 0; array < arrays; array++, host += owned)
        copy_floats(adapter->device, adapter->device->download, host, adapter_array(adapter, array), owned);
}

void adapter_upload(struct adapter *adapter, int arrays, const float *host)
{
    struct device *device = adapter->device;
    const struct lora_layout *layout = &adapter->layout;
    for (int array = 0; array < arrays; array++, host += layout->owned_count) {
        float *values = adapter_array(adapter, array);
        copy_floats(device, device->upload, values, host, layout->owned_count);
        if (layout->count > layout->split_count)
            tensors_broadcast(adapter->model->stage, values + layout->split_count, layout->count - layout->split_count);
    }
    for (int array = arrays; array < adapter_array_count(adapter); array++)
        device->zero(device, adapter_array(adapter, array), layout->count * sizeof(float));
    adapter_note_overwritten(adapter);
}

static struct byte_range bytes_of_arrays(const struct adapter *adapter)
{
    return (struct byte_range){(char *)adapter->arrays, adapter_arrays_size(adapter)};
}

void adapter_send(const struct adapter *adapter, struct communicator *peers, int receiver)
{
    tensors_send_receive(peers, receiver, bytes_of_arrays(adapter), receiver, (struct byte_range){0});
}

void adapter_receive(struct adapter *adapter, struct communicator *peers, int sender)
{
    tensors_send_receive(peers, sender, (struct byte_range){0}, sender, bytes_of_arrays(adapter));
    adapter_note_overwritten(adapter);
}
