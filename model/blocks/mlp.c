#include "model/blocks/mlp.h"

#include "model/blocks/network.h"
#include "model/json_file.h"

static const struct setting settings_table[] = {
    SETTING("mlp_size", mlp_settings, size),
    UNHASHED_SETTING(mlp_settings, has_bias), /* biases are hashed from the tensor list */
    ACTIVATION_SETTINGS(mlp_settings),
    {0},
};

bool mlp_read(const json_t *json, const char *size_key, struct mlp_settings *out, struct error *err)
{
    return json_read_size(json, size_key, 0, &out->size, err) &&
           activation_read(json, "hidden_act", ACTIVATION_SWIGLU, &out->activation, err);
}

BLOCK_STATE(struct network, network_of)

static void mlp_describe(const struct model_config *config, const void *settings, struct split split,
                         struct block_spec *out)
{
    const struct mlp_settings *s = settings;
    struct range columns = split_range(split, s->size);
    struct tensor_spec *t = out->tensors;
    t[GATE] = column_parallel("gate_proj", LORA_MLP, s->size, config->hidden_size, columns);
    t[UP] = column_parallel("up_proj", LORA_MLP, s->size, config->hidden_size, columns);
    t[DOWN] = row_parallel("down_proj", LORA_MLP, config->hidden_size, s->size, columns);
    t[GATE].has_bias = t[UP].has_bias = t[DOWN].has_bias = s->has_bias;
    network_fuse_gate(s->activation, t);
    out->max_ranks = s->size;
}

static void mlp_allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct mlp_settings *s = block->settings;
    network_allocate(block, network_of(block), s->activation, NULL, kept, scratch);
}

static void mlp_forward(const struct block *block, struct tensor y)
{
    network_forward(block, network_of(block), block->pass->normed, block->accumulates, y);
}

static void mlp_backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    network_backward(block, network_of(block), block->pass->normed, dy, block->accumulates, dx);
}

const struct block_kind mlp_block = {"mlp", 11,           settings_table, mlp_describe,
                                     NULL,  mlp_allocate, mlp_forward,    mlp_backward};

enum { SCALE = NETWORK_TENSORS }; /* it has one output, whose sigmoid scales the shared expert's */

static void shared_describe(const struct model_config *config, const void *settings, struct split split,
                            struct block_spec *out)
{
    struct tensor_spec *t = out->tensors;
    mlp_describe(config, settings, split, out);
    t[GATE].name = "shared_expert.gate_proj";
    t[UP].name = "shared_expert.up_proj";
    t[DOWN].name = "shared_expert.down_proj";
    t[SCALE] = column_parallel("shared_expert_gate", LORA_FROZEN, 1, config->hidden_size, range_whole(1));
    t[SCALE].fp32_output = true;
}

static void shared_allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct network *network = network_of(block);
    mlp_allocate(block, kept, scratch);
    network->activation.scales = bump_alloc_tensor(kept, DTYPE_F32, block->rows, 1);
    network->activation.sigmoid = true;
    network->dscales = bump_alloc_tensor(scratch, block->device->activations, block->trains ? block->rows : 0, 1);
}

static void shared_forward(const struct block *block, struct tensor y)
{
    block_project(block, SCALE, block->pass->normed, network_of(block)->activation.scales);
    mlp_forward(block, y);
}

static void shared_backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    mlp_backward(block, dy, dx);
    block_project_backward(block, SCALE, block->pass->normed, network_of(block)->dscales, ADD, dx);
}

const struct block_kind shared_expert_block = {
    "shared_expert", 14, settings_table, shared_describe, NULL, shared_allocate, shared_forward, shared_backward};
