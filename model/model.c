#include "model/model.h"

#include "base/memory.h"
#include "model/memory/bump_allocator.h"

#include <stdlib.h>

int model_fused_width(const struct model *model, enum projection first)
{
    int width = 0;
    for (int i = 0; i < projection_fused_count(first); i++)
        width += model_projection_width(model, first + i);
    return width;
}

struct linear model_linear(const struct model *model, int layer, enum projection first, int rows)
{
    enum dtype activations = model->device->activations;
    enum dtype output_dtype = projection_kinds[first].fp32_output ? DTYPE_F32 : activations;
    struct linear op = {
        .part_count = projection_fused_count(first),
        .x = bump_tensor_shape(activations, rows, model->shard.projections[first].inputs.count),
        .y = bump_tensor_shape(output_dtype, rows, model_fused_width(model, first)),
    };
    for (int i = 0; i < op.part_count; i++) {
        enum projection projection = first + i;
        op.parts[i] = (struct linear_part){{NULL, activations, model_projection_width(model, projection), op.x.width},
                                           .lora = -1};
        if (model->weights.layers) {
            op.parts[i].weight = model->weights.layers[layer].matrices[projection];
            op.parts[i].bias = model->weights.layers[layer].biases[projection];
        }
    }
    return op;
}

static bool check_heads(const struct model_config *config, const struct device *device, struct error *err)
{
    return (config->head_size <= device->max_head_size &&
            MAX(config->delta_key_size, config->delta_value_size) <= device->max_state_size) ||
           fail(err, ERROR_USER,
                "on a GPU, head_dim may be %d at most, and linear_key_head_dim and linear_value_head_dim %d: use "
                "--device cpu",
                device->max_head_size, device->max_state_size);
}

/* Lets the device choose its GEMM algorithms for each fused set of projections. All layers have the same shapes, so the
 * first layer that has the set stands for the others. */
static bool prepare_projections(struct model *model, struct error *err)
{
    struct device *device = model->device;
    for (enum projection first = 0; device->linear.prepare && first < PROJECTION_COUNT;
         first += projection_fused_count(first)) {
        const struct projection_kind *kind = &projection_kinds[first];
        int layer = 0;
        while (layer <= model->config.layers && !config_has(&model->config, layer, kind->block))
            layer++;
        if (layer > model->config.layers || kind->per_expert)
            continue;
        struct linear op = model_linear(model, layer, first, 0);
        if (!device->linear.prepare(device, &op, err))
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
    model->limits = options->limits;
    model->uses_graphs = model->device->graphs.begin && !options->no_graphs;
    memcpy(&model->config, &identity->config, sizeof model->config); /* with its padding, for config_equal */
    model->shard = config_shard(&model->config, communicator_rank(model->replica), communicator_size(model->replica));
    if (check_heads(&model->config, model->device, err) &&
        weights_load(&model->weights, &options->source, identity, &model->shard, model->device, err) &&
        prepare_projections(model, err))
        return model;
    model_destroy(model);
    return NULL;
}

void model_start(struct model *model)
{
    memory_pool_init(&model->pool, model->device, model->replica, model->limits.pool);
}

void model_destroy(struct model *model)
{
    if (!model)
        return;
    memory_pool_destroy(&model->pool);
    free(model->host_pass_buffer);
    weights_free(&model->weights);
    free(model);
}
