#include "model/files/weights.h"

#include "base/memory.h"
#include "base/thread_pool.h"
#include "model/files/ngram_table.h"
#include "model/files/packer.h"
#include "model/files/vision_weights.h"
#include "model/vision.h"

#include <stdlib.h>

/* Returns a tensor's matrix within packed weights that begin at `base`. */
static struct matrix packed_matrix(const struct planned_tensor *tensor, const char *base)
{
    struct matrix matrix = tensor->shape;
    matrix.data = base + tensor->offset;
    matrix.expert_stride = tensor->size;
    return matrix;
}

struct thread_pool *weights_source_threads(const struct weights_source *source, struct error *err)
{
    return thread_pool_create(MAX(source->threads, 1), source->cpus, err);
}

static bool upload_part(void *context, size_t offset, const void *bytes, size_t size, struct error *err)
{
    struct weights *weights = context;
    (void)err;
    weights->device->upload(weights->device, (char *)weights->allocation + offset, bytes, size);
    return true;
}

/* Generates random weights: the matrices on the device, and the vectors, which are small, on the host. */
static bool make_random(struct weights *weights, const struct load_plan *plan, struct error *err)
{
    struct device *device = plan->device;
    char *base = weights->allocation;
    for (const struct planned_tensor *tensor = load_plan_begin(plan); tensor < load_plan_end(plan); tensor++) {
        if (!tensor->is_vector) {
            struct matrix packed = packed_matrix(tensor, base);
            device->randomize(device, &packed, &tensor->random);
            continue;
        }
        void *vector = memory_new(tensor->size, 1, err);
        if (!vector)
            return false;
        load_plan_pack(plan, tensor, vector);
        device->upload(device, base + tensor->offset, vector, tensor->size);
        free(vector);
    }
    return true;
}

static bool load_planned(struct weights *weights, const struct load_plan *plan, const struct weights_source *source,
                         const struct model_identity *identity, struct error *err)
{
    if (plan->files && !device_is_gpu(plan->device))
        return packed_file_load(&weights->packed, plan, identity, source, err);
    weights->allocation = plan->device->allocate(plan->device, plan->size, err);
    if (!weights->allocation)
        return fail_within(err, "the weights");
    return plan->files ? packer_run(plan, source, identity->files_version, upload_part, weights, err)
                       : make_random(weights, plan, err);
}

static void point_at_tensors(struct weights *weights, const struct load_plan *plan)
{
    const struct model_config *config = plan->config;
    const char *base = weights->allocation ? weights->allocation : (const void *)weights->packed.mapping.data;
    for (const struct planned_tensor *tensor = load_plan_begin(plan); tensor < load_plan_end(plan); tensor++) {
        if (tensor->matrix)
            *tensor->matrix = packed_matrix(tensor, base);
        if (tensor->vector)
            *tensor->vector = (const float *)(base + tensor->offset);
    }
    if (config->tied_embeddings)
        weights->tensors[shard_slot(plan->shard, config->layers, config->block_count - 1, 0)].matrix =
            weights->embedding;
    weights->size = plan->size;
}

bool weights_load(struct weights *weights, const struct weights_source *source, const struct model_identity *identity,
                  const struct shard *shard, struct device *device, struct error *err)
{
    size_t slots = shard_slot_count(&identity->config, shard);
    struct safetensors *files = source->random_weights ? NULL : safetensors_open(source->directory, err);
    if (!files && !source->random_weights)
        return false;
    struct load_plan plan = {files, &identity->config, shard, device};
    *weights = (struct weights){.tensors = memory_new(slots, sizeof *weights->tensors, err), .device = device};
    bool ok = weights->tensors != NULL;
    if (ok && shard_has_vision(&identity->config, shard))
        ok = (weights->vision = memory_new(vision_weights_count(&identity->config), sizeof *weights->vision, err)) !=
             NULL;
    ok = ok && load_plan_make(&plan, weights, err) && load_planned(weights, &plan, source, identity, err);
    if (ok && shard_ngram_block(&identity->config, shard) >= 0)
        ok = (weights->ngram_tables = ngram_tables_open(source, identity, shard, err)) != NULL;
    if (ok)
        point_at_tensors(weights, &plan);
    load_plan_free(&plan);
    safetensors_close(files);
    if (!ok)
        weights_free(weights);
    return ok;
}

bool weights_are_intact(struct weights *weights)
{
    if (weights->ngram_tables && !ngram_tables_are_intact(weights->ngram_tables))
        return false;
    return !weights->packed.mapping.data || packed_file_is_intact(&weights->packed);
}

void weights_free(struct weights *weights)
{
    if (weights->allocation)
        weights->device->release(weights->device, weights->allocation);
    packed_file_close(&weights->packed);
    ngram_tables_close(weights->ngram_tables);
    free(weights->tensors);
    free(weights->vision);
    *weights = (struct weights){0};
}

/* Returns the bytes of the rank's slice of one matrix of a projection. */
static size_t estimate_matrix(const struct model_config *config, const struct tensor_cursor *at, enum dtype widened)
{
    const struct matrix_shard *part = &at->spec->shard;
    size_t outputs = (size_t)part->outputs.count, inputs = (size_t)part->inputs.count;
    struct quantization quantization = config_quantization(config, at->layer, at->block, at->index, part->inputs.first);
    if (quantization.format != FORMAT_PLAIN)
        return outputs *
               (CEIL_DIV(inputs * (size_t)format_traits(quantization.format).bits, 8) +
                (size_t)quantization_groups(quantization, part->inputs.count) * scale_size(quantization.scale_type));
    bool may_be_widened = config->quantization.format != FORMAT_PLAIN && at->spec->heads > 0;
    return outputs * inputs * dtype_size(may_be_widened ? widened : config->dtype);
}

size_t weights_estimate(const struct model_config *config, const struct shard *shard, enum dtype activations)
{
    size_t embedding = (size_t)shard->vocabulary.count * (size_t)config->hidden_size * dtype_size(config->dtype);
    size_t size = shard->stage > 0 || (config->tied_embeddings && shard->stages == 1) ? 0 : embedding;
    for (struct tensor_cursor at = {0}; shard_next_tensor(config, shard, &at);)
        if (!at.spec->is_vector)
            size += (size_t)MAX(tensor_spec_local_copies(at.spec).count, 1) * estimate_matrix(config, &at, activations);
    return size + (shard_has_vision(config, shard) ? vision_weights_estimate(config) : 0);
}

size_t weights_beyond_estimate(const struct weights *weights, const struct model_config *config,
                               const struct shard *shard)
{
    size_t size = 0;
    for (struct tensor_cursor at = {0}; shard_next_tensor(config, shard, &at);) {
        const struct matrix *matrix = &weights->tensors[at.slot].matrix;
        if (matrix->quantization.format != FORMAT_PLAIN ||
            config_quantization(config, at.layer, at.block, at.index, 0).format == FORMAT_PLAIN)
            continue;
        size_t expected = estimate_matrix(config, &at, matrix->dtype);
        size += (size_t)tensor_spec_local_copies(at.spec).count * (MAX(matrix->expert_stride, expected) - expected);
    }
    return size;
}
