#include "model/blocks/norm.h"

#include "model/blocks/block.h"

enum { WEIGHT, BRANCH_WEIGHT };

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    (void)settings, (void)split;
    out->tensors[WEIGHT] = norm_spec("weight", config->hidden_size, config->zero_centered_norms);
}

static struct norm norm_of(const struct block *join, struct tensor normed)
{
    return (struct norm){join->stream, .y = normed, .index = join->stream_rows, .weight = join->weights[WEIGHT].vector,
                         .epsilon = join->config->norm_epsilon};
}

static void read_stream(const struct block *join, struct residual input, struct tensor normed)
{
    struct norm norm = norm_of(join, normed);
    if (input.branch.data) {
        norm.sum = join->stream;
        norm.x = input.stream;
        norm.branch = input.branch;
    }
    join->device->rows.norm(join->device, &norm);
}

static struct residual write_stream(const struct block *join, struct tensor next_stream)
{
    (void)next_stream;
    return (struct residual){join->stream, join->branch};
}

static struct tensor write_backward(const struct block *join)
{
    return join->pass->dbranch;
}

static void read_backward(const struct block *join, struct tensor dnormed)
{
    struct norm norm = norm_of(join, tensor_rows(join->pass->normed, 0, join->rows));
    join->device->rows.norm_backward(join->device, &norm, dnormed, join->pass->dresidual, join->pass->dbranch);
}

const struct block_kind norm_block = {
    .name = "norm",
    .settings = (const struct setting[]){{0}},
    .describe = describe,
    .join = &(const struct join_ops){read_stream, write_stream, write_backward, read_backward},
};

static void sandwich_describe(const struct model_config *config, const void *settings, struct split split,
                              struct block_spec *out)
{
    (void)split;
    bool feedforward = ((const struct sandwich_norm_settings *)settings)->feedforward;
    out->tensors[WEIGHT] = norm_spec(feedforward ? "pre_feedforward_layernorm.weight" : "input_layernorm.weight",
                                     config->hidden_size, config->zero_centered_norms);
    out->tensors[BRANCH_WEIGHT] =
        norm_spec(feedforward ? "post_feedforward_layernorm.weight" : "post_attention_layernorm.weight",
                  config->hidden_size, config->zero_centered_norms);
}

BLOCK_STATE(struct tensor, branch_gradient_of)

/* The join's `branch` is the second norm's input, and the pass's is its output. */
static void sandwich_allocate(struct block *join, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    int width = join->config->hidden_size;
    join->branch = block_alloc_activations(join, join->trains ? kept : scratch, width);
    *branch_gradient_of(join) = join->trains ? block_alloc_activations(join, scratch, width) : (struct tensor){0};
}

static struct norm branch_norm_of(const struct block *join)
{
    return (struct norm){join->branch, .y = join->pass->branch, .weight = join->weights[BRANCH_WEIGHT].vector,
                         .epsilon = join->config->norm_epsilon};
}

static struct residual sandwich_write(const struct block *join, struct tensor next_stream)
{
    (void)next_stream;
    struct norm norm = branch_norm_of(join);
    join->device->rows.norm(join->device, &norm);
    return (struct residual){join->stream, norm.y};
}

static struct tensor sandwich_write_backward(const struct block *join)
{
    struct norm norm = branch_norm_of(join);
    join->device->rows.norm_backward(join->device, &norm, join->pass->dbranch, (struct tensor){0},
                                     *branch_gradient_of(join));
    return *branch_gradient_of(join);
}

const struct block_kind sandwich_norm_block = {
    .name = "sandwich_norm",
    .settings = (const struct setting[]){UNHASHED_SETTING(sandwich_norm_settings, feedforward), {0}},
    .describe = sandwich_describe,
    .allocate = sandwich_allocate,
    .join = &(const struct join_ops){read_stream, sandwich_write, sandwich_write_backward, read_backward},
};
