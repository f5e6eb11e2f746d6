#include "model/model.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/block_kind.h"
#include "model/memory/bump_allocator.h"
#include "model/vision.h"

#include <stdlib.h>

/* Published configs may fail to list a few small matrices that are not quantized, which deserves no warning. */
#define NOTABLE_EXCESS_DIVISOR 10

const struct weight *model_weights(const struct model *model, int layer, int block)
{
    static const struct weight none[MAX_BLOCK_TENSORS];
    return model->weights.tensors ? &model->weights.tensors[shard_slot(&model->shard, layer, block, 0)] : none;
}

struct linear model_linear(const struct model *model, int layer, int block, int first, int rows)
{
    const struct block_spec *spec = &model->shard.blocks[block];
    const struct weight *weights = model_weights(model, layer, block) + first;
    const struct tensor_spec *parts = &spec->tensors[first];
    enum dtype activations = model->device->activations;
    struct linear op = {.part_count = tensor_spec_fused_count(spec, first)};
    int inputs = parts->shard.inputs.count, width = 0;
    for (int i = 0; i < op.part_count; i++) {
        struct matrix shape = {NULL, activations, parts[i].shard.outputs.count, inputs};
        shape.quantization = config_quantization(&model->config, layer, block, first + i, parts->shard.inputs.first);
        op.parts[i] = (struct linear_part){model->weights.tensors ? weights[i].matrix : shape, weights[i].vector, -1};
        width += shape.outputs;
    }
    op.x = bump_tensor_shape(activations, rows, inputs);
    op.y = bump_tensor_shape(parts->fp32_output ? DTYPE_F32 : activations, rows, width);
    return op;
}

bool model_check_device(const struct model_config *config, const struct device *device, struct error *err)
{
    for (int block = 0; block < config->block_count; block++) {
        const struct block_kind *kind = block_kind_of(config, block);
        if (kind->check_device && !kind->check_device(config->blocks[block].settings, device, err))
            return false;
    }
    return true;
}

/* Lets the device choose its GEMM algorithms for each fused set of projections. A block has the same shapes in all its
 * layers, but not always the same formats. */
static bool prepare_projections(struct model *model, struct error *err)
{
    const struct model_config *config = &model->config;
    struct device *device = model->device;
    for (struct tensor_cursor at = {0}; device->linear.prepare && shard_next_tensor(config, &model->shard, &at);) {
        if (!tensor_spec_begins_dense_set(at.spec))
            continue;
        struct linear op = model_linear(model, at.layer, at.block, at.index, 0);
        if (!device->linear.prepare(device, &op, err))
            return false;
    }
    return true;
}

static bool prepare_vision_projections(struct model *model, struct error *err)
{
    struct device *device = model->device;
    if (!device->linear.prepare || !model->weights.vision)
        return true;
    for (int slot = 0; slot < vision_slot(model->config.vision.layers, 0); slot++) {
        const struct weight *weight = &model->weights.vision[slot];
        struct linear op = {.parts = {{weight->matrix, weight->vector, -1}}, .part_count = 1};
        op.x = bump_tensor_shape(device->activations, 0, weight->matrix.inputs);
        op.y = bump_tensor_shape(device->activations, 0, weight->matrix.outputs);
        if (weight->matrix.data && !device->linear.prepare(device, &op, err))
            return false;
    }
    return true;
}

struct model *model_load(const struct model_options *options, const struct model_identity *identity, struct error *err)
{
    struct model *model = memory_new(1, sizeof *model, err);
    if (!model)
        return NULL;
    model->device = options->device;
    model->replica = options->replica;
    model->stage = options->stage;
    model->pipeline = options->pipeline;
    model->limits = options->limits;
    model->uses_graphs = model->device->graphs.begin && !options->no_graphs;
    memcpy(&model->config, &identity->config, sizeof model->config); /* with its padding, to be compared */
    model->shard = config_shard(&model->config, communicator_rank(model->replica), communicator_size(model->replica),
                                communicator_size(model->pipeline));
    for (int block = 0; block < model->config.block_count; block++)
        rope_frequencies(&model->shard.blocks[block].rope, model->rope_frequencies[block]);
    if (model_check_device(&model->config, model->device, err) &&
        weights_load(&model->weights, &options->source, identity, &model->shard, model->device, err) &&
        prepare_projections(model, err) && prepare_vision_projections(model, err))
        return model;
    model_destroy(model);
    return NULL;
}

/* The limits were set before loading, from what config.json says about the weights. */
static void correct_limits(struct model *model)
{
    struct memory_limits *limits = &model->limits;
    size_t excess = weights_beyond_estimate(&model->weights, &model->config, &model->shard);
    if (excess == 0)
        return;
    limits->pool -= MIN(excess, limits->pool);
    limits->offload_above = MIN(limits->offload_above, limits->pool / OFFLOAD_DIVISOR);
    if (model->shard.rank == 0 && excess > model->weights.size / NOTABLE_EXCESS_DIVISOR)
        log_warning("the files have unquantized weights that config.json calls quantized, so a worker has %s less "
                    "memory than planned: correct or remove the quantization_config",
                    text_size((double)excess).text);
}

void model_start(struct model *model)
{
    correct_limits(model);
    image_cache_init(&model->image_cache, model->limits.image_cache);
    memory_pool_init(&model->pool, model->device, model->replica, model->limits.pool);
    model->limits.offload_above = memory_pool_agree_limit(&model->pool, model->limits.offload_above);
}

void model_destroy(struct model *model)
{
    if (!model)
        return;
    memory_pool_destroy(&model->pool);
    image_cache_destroy(&model->image_cache);
    free(model->host_pass_buffer);
    weights_free(&model->weights);
    free(model);
}
