#include "model/blocks/norm.h"

#include "model/blocks/block.h"

enum { WEIGHT };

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
