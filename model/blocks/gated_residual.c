#include "model/blocks/gated_residual.h"

#include "model/blocks/block.h"
#include "model/json_file.h"

#define MAX_BOTTLENECK (1 << 16)

static const struct setting settings_table[] = {
    SETTING("stream_bottleneck", gated_residual_settings, bottleneck),
    SETTING("read_only_streams", gated_residual_settings, read_only),
    {0},
};

bool gated_residual_read(const json_t *json, struct model_config *config, struct gated_residual_settings *out,
                         struct error *err)
{
    return json_read_bounded(json, "hc_count", 4, MAX_STREAMS, &config->streams, err) &&
           (config->streams > 1 || fail(err, ERROR_USER, "hc_count must be at least 2")) &&
           json_read_bounded(json, "hc_lowrank", 320, MAX_BOTTLENECK, &out->bottleneck, err);
}

enum { NORM, UP, DOWN, WRITE_GATES };

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    (void)split;
    const struct gated_residual_settings *s = settings;
    struct tensor_spec *t = out->tensors;
    int width = config_stream_width(config);
    t[NORM] = norm_spec("hc_norm.weight", width, config->zero_centered_norms);
    t[UP] = replicated("input_mix_weight_up", width, s->bottleneck);
    t[DOWN] = replicated("input_mix_weight_down", s->bottleneck, width);
    t[DOWN].fp32_output = true;
    if (s->read_only)
        return;
    t[WRITE_GATES] = replicated("block_inject_weight", config->streams, width);
    t[WRITE_GATES].fused = t[WRITE_GATES].fp32_output = true;
}

struct gated_residual_tensors {
    /* Kept for the backward pass, as is the join's `branch`. `down` ends with the gates for writing. The next join
     * reads those in its first operation, before it writes to any kept tensor. */
    struct tensor down, up;

    /* Scratch. Going backward, `normed` and `bottleneck` also hold the gradients that are as wide as they are. */
    struct tensor normed, bottleneck;
    struct tensor ddown, dbranch;
};

BLOCK_STATE(struct gated_residual_tensors, tensors_of)

static void allocate(struct block *join, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct gated_residual_settings *s = join->settings;
    struct gated_residual_tensors *t = tensors_of(join);
    *t = (struct gated_residual_tensors){0};
    t->down = bump_alloc_tensor(kept, DTYPE_F32, join->rows, block_fused_width(join, DOWN));
    t->up = block_alloc_activations(join, kept, block_width(join, UP));
    t->normed = block_alloc_activations(join, scratch, t->up.width);
    t->bottleneck = block_alloc_activations(join, scratch, s->bottleneck);
    if (join->trains)
        t->ddown = block_alloc_activations(join, scratch, t->down.width);
    if (join->trains && !s->read_only) {
        join->branch = block_alloc_activations(join, kept, join->config->hidden_size);
        t->dbranch = block_alloc_activations(join, scratch, join->config->hidden_size);
    }
}

/* In the output layer, a chunk may have fewer rows than were allocated. */
static struct tensor own_rows(const struct block *join, struct tensor tensor)
{
    return tensor_rows(tensor, 0, join->rows);
}

static struct stream_read read_of(const struct block *join, struct tensor y)
{
    const struct gated_residual_tensors *t = tensors_of(join);
    return (struct stream_read){
        .count = join->config->streams,
        .x = join->stream,
        .index = join->stream_rows,
        .weight = join->weights[NORM].vector,
        .epsilon = join->config->norm_epsilon,
        .normed = own_rows(join, t->normed),
        .up = own_rows(join, t->up),
        .down = own_rows(join, block_columns(join, t->down, DOWN)),
        .bottleneck = own_rows(join, t->bottleneck),
        .y = y,
    };
}

static void read_streams(const struct block *join, struct residual input, struct tensor normed)
{
    struct device *device = join->device;
    struct stream_read op = read_of(join, normed);
    device->streams.norm(device, &input, &op);
    block_project(join, DOWN, op.normed, own_rows(join, tensors_of(join)->down));
    device->streams.activate(device, &op);
    block_project(join, UP, op.bottleneck, op.up);
    device->streams.mix(device, &op);
}

static void reread(const struct block *join, struct tensor normed)
{
    struct stream_read op = read_of(join, normed);
    join->device->streams.norm(join->device, &(struct residual){0}, &op);
    join->device->streams.mix(join->device, &op);
}

static struct residual write_streams(const struct block *join, struct tensor next_stream)
{
    (void)next_stream;
    return (struct residual){join->stream, join->branch, block_columns(join, tensors_of(join)->down, WRITE_GATES)};
}

static struct tensor write_backward(const struct block *join)
{
    const struct gated_residual_tensors *t = tensors_of(join);
    struct residual sum = write_streams(join, (struct tensor){0});
    join->device->streams.sum_backward(join->device, &sum, join->pass->dresidual, t->dbranch,
                                       block_columns(join, t->ddown, WRITE_GATES));
    return t->dbranch;
}

static void read_backward(const struct block *join, struct tensor dnormed)
{
    struct device *device = join->device;
    struct stream_read op = read_of(join, (struct tensor){0});
    struct tensor ddown = own_rows(join, tensors_of(join)->ddown);
    device->streams.mix_backward(device, &op, dnormed);
    block_project_backward(join, UP, op.bottleneck, op.normed, SET, op.bottleneck);
    device->streams.activate_backward(device, &op, block_columns(join, ddown, DOWN));
    block_project_backward(join, DOWN, op.normed, ddown, SET, op.normed);
    device->streams.norm_backward(device, &op, dnormed, join->pass->dresidual);
}

const struct block_kind gated_residual_block = {
    .name = "gated_residual",
    .first_tensor_id = 800,
    .settings = settings_table,
    .describe = describe,
    .allocate = allocate,
    .join = &(const struct join_ops){read_streams, write_streams, write_backward, read_backward, .reread = reread},
};
