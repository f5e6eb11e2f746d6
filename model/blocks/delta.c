#include "model/blocks/delta.h"

#include "model/blocks/attention.h"
#include "model/blocks/block.h"
#include "model/json_file.h"

#define L2_NORM_EPSILON 1e-6F /* added to the sum of squares when a head of q or k is normalized */
#define RANDOM_RATES ((struct distribution){-1.5F, 2.5F}) /* from a very slow decay to a very fast one */

static const struct setting settings_table[] = {
    SETTING("delta_heads", delta_settings, value_heads),
    SETTING("delta_key_heads", delta_settings, key_heads),
    SETTING("delta_key_size", delta_settings, key_size),
    SETTING("delta_value_size", delta_settings, value_size),
    {0},
};

bool delta_read(const json_t *json, struct delta_settings *out, struct error *err)
{
    int taps;
    if (!json_read_bounded(json, "linear_num_value_heads", 32, MAX_HEADS, &out->value_heads, err) ||
        !json_read_size(json, "linear_num_key_heads", 16, &out->key_heads, err) ||
        !json_read_bounded(json, "linear_key_head_dim", 128, MAX_HEAD_SIZE, &out->key_size, err) ||
        !json_read_bounded(json, "linear_value_head_dim", 128, MAX_HEAD_SIZE, &out->value_size, err) ||
        !json_read_size(json, "linear_conv_kernel_dim", CONVOLUTION_TAPS, &taps, err))
        return false;
    if (taps != CONVOLUTION_TAPS)
        return fail(err, ERROR_USER, "linear_conv_kernel_dim %d is not supported, only %d", taps, CONVOLUTION_TAPS);
    return out->value_heads % out->key_heads == 0 ||
           fail(err, ERROR_USER, "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                out->value_heads, out->key_heads);
}

static bool check_device(const void *settings, const struct device *device, struct error *err)
{
    const struct delta_settings *s = settings;
    return MAX(s->key_size, s->value_size) <= device->max_state_size ||
           fail(err, ERROR_USER,
                "on a GPU, linear_key_head_dim and linear_value_head_dim may be %d at most: use --device cpu",
                device->max_state_size);
}

enum { Q, K, V, Z, OUT, A, B, CONVOLUTION_Q, CONVOLUTION_K, CONVOLUTION_V, RATES, BIASES, NORM };

static struct head_split heads_of(const struct delta_settings *s, struct split split)
{
    return split_heads(split, s->value_heads, s->key_heads, s->key_size);
}

static struct delta_shape shape_of(const struct delta_settings *s, struct split split)
{
    return (struct delta_shape){heads_of(s, split).shape, s->value_size};
}

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct delta_settings *s = settings;
    struct head_split heads = heads_of(s, split);
    struct range own_keys = range_scale(heads.keys, s->key_size),
                 own_values = range_scale(heads.queries, s->value_size);
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size, keys = s->key_heads * s->key_size, values = s->value_heads * s->value_size;
    t[Q] = column_parallel("in_proj_q", LORA_ATTENTION, keys, hidden, own_keys);
    t[K] = column_parallel("in_proj_k", LORA_ATTENTION, keys, hidden, own_keys);
    t[V] = column_parallel("in_proj_v", LORA_ATTENTION, values, hidden, own_values);
    t[Z] = column_parallel("in_proj_z", LORA_ATTENTION, values, hidden, own_values);
    t[OUT] = row_parallel("out_proj", LORA_ATTENTION, hidden, values, own_values);
    t[A] = column_parallel("in_proj_a", LORA_FROZEN, s->value_heads, hidden, heads.queries);
    t[B] = column_parallel("in_proj_b", LORA_FROZEN, s->value_heads, hidden, heads.queries);
    t[K].fused = t[V].fused = t[Z].fused = t[B].fused = true;
    t[A].fp32_output = t[B].fp32_output = true;
    for (int part = 0; part < 3; part++) {
        t[Q + part].stack = (struct stack){"in_proj_qkv.weight", part * keys, 2 * keys + values};
        t[CONVOLUTION_Q + part] = (struct tensor_spec){
            .name = "conv1d.weight",
            .is_vector = true,
            .outputs = t[Q + part].outputs,
            .inputs = CONVOLUTION_TAPS,
            .shard = {t[Q + part].shard.outputs, range_whole(CONVOLUTION_TAPS)},
            .stack = {"conv1d.weight", part * keys, 2 * keys + values},
            .random = distribution_for_sum(CONVOLUTION_TAPS),
        };
    }
    t[RATES] = vector_spec("A_log", s->value_heads, heads.queries, RANDOM_RATES);
    t[BIASES] = vector_spec("dt_bias", s->value_heads, heads.queries, RANDOM_BIASES);
    t[NORM] = norm_spec("norm.weight", s->value_size, false);

    /* The convolution's state comes first, and then the delta rule's. */
    out->cache.state_floats = convolution_state_floats(shape_of(s, split)) + delta_state_floats(shape_of(s, split));
    out->max_ranks = s->value_heads;
}

struct delta_tensors {
    /* Kept for the backward pass, which replaces `qkvz` with its gradient. */
    struct tensor qkvz, ab;    /* the outputs of the two fused input projections */
    struct tensor qkv;         /* after the convolution */
    struct tensor deltas, out; /* of the delta rule */

    /* Scratch. */
    struct tensor gated; /* the output of the gated norm */
    struct tensor dout, dqkv, dab;
};

BLOCK_STATE(struct delta_tensors, tensors_of)

static struct convolution convolution_of(const struct block *block)
{
    const struct delta_tensors *t = tensors_of(block);
    const struct weight *taps = &block->weights[CONVOLUTION_Q];
    struct delta_shape shape = shape_of(block->settings, block_split(block));
    return (struct convolution){
        .recurrence = block->pass->recurrence,
        .shape = shape,
        .weights = {taps[0].vector, taps[1].vector, taps[2].vector},
        .epsilon = L2_NORM_EPSILON / (float)shape.heads.size,
        .x = tensor_columns(t->qkvz, 0, t->qkv.width),
        .y = t->qkv,
        .state_offset = block_cache_start(block).state_floats,
        .workspace = block->pass->workspace,
    };
}

static struct delta_rule rule_of(const struct block *block, const struct convolution *convolution)
{
    const struct delta_tensors *t = tensors_of(block);
    return (struct delta_rule){
        .recurrence = convolution->recurrence,
        .shape = convolution->shape,
        .rates = block->weights[RATES].vector,
        .biases = block->weights[BIASES].vector,
        .q = block_columns(block, t->qkv, Q),
        .k = block_columns(block, t->qkv, K),
        .v = block_columns(block, t->qkv, V),
        .a = block_columns(block, t->ab, A),
        .b = block_columns(block, t->ab, B),
        .out = t->out,
        .deltas = t->deltas,
        .state_offset = convolution->state_offset + convolution_state_floats(convolution->shape),
        .workspace = convolution->workspace,
    };
}

static struct gated_norm norm_of(const struct block *block)
{
    const struct delta_settings *s = block->settings;
    const struct delta_tensors *t = tensors_of(block);
    return (struct gated_norm){
        .x = t->out,
        .z = block_columns(block, t->qkvz, Z),
        .y = t->gated,
        .size = s->value_size,
        .weight = block->weights[NORM].vector,
        .epsilon = block->config->norm_epsilon,
    };
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct delta_tensors *t = tensors_of(block);
    int channels = delta_channels(shape_of(block->settings, block_split(block)));
    int values = block_width(block, V), gates = block_fused_width(block, A);
    *t = (struct delta_tensors){0};
    t->qkvz = block_alloc_activations(block, kept, channels + values);
    t->ab = bump_alloc_tensor(kept, DTYPE_F32, block->rows, gates);
    t->qkv = block_alloc_activations(block, kept, channels);
    t->out = block_alloc_activations(block, kept, values);
    t->gated = block_alloc_activations(block, scratch, values);
    if (block->trains) {
        t->deltas = block_alloc_activations(block, kept, values);
        t->dout = block_alloc_activations(block, scratch, values);
        t->dqkv = block_alloc_activations(block, scratch, channels);
        t->dab = block_alloc_activations(block, scratch, gates);
    }

    const struct recurrence_ops *ops = &block->device->recurrence;
    struct convolution convolution = convolution_of(block);
    struct delta_rule rule = rule_of(block, &convolution);
    pass_need_workspace(block->pass, ops->convolution_workspace(block->device, &convolution, block->trains));
    pass_need_workspace(block->pass, ops->delta_workspace(block->device, &rule, block->trains));
}

static void forward(const struct block *block, struct tensor y)
{
    struct device *device = block->device;
    const struct delta_tensors *t = tensors_of(block);
    struct convolution convolution = convolution_of(block);
    struct delta_rule rule = rule_of(block, &convolution);
    struct gated_norm norm = norm_of(block);

    block_project(block, Q, block->pass->normed, t->qkvz);
    block_project(block, A, block->pass->normed, t->ab);
    device->recurrence.convolve(device, &convolution);
    device->recurrence.delta_rule(device, &rule);
    device->recurrence.gated_norm(device, &norm);
    block_project(block, OUT, t->gated, y);
}

static void backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    struct device *device = block->device;
    const struct delta_tensors *t = tensors_of(block);
    struct convolution convolution = convolution_of(block);
    struct delta_rule rule = rule_of(block, &convolution);
    struct gated_norm norm = norm_of(block);
    struct delta_gradients d = {
        .out = t->dout,
        .q = block_columns(block, t->dqkv, Q),
        .k = block_columns(block, t->dqkv, K),
        .v = block_columns(block, t->dqkv, V),
        .a = block_columns(block, t->dab, A),
        .b = block_columns(block, t->dab, B),
    };

    /* The output projection's input is not kept. The norm's backward pass recomputes it, just before the LoRA gradients
     * need it. */
    struct linear last = block_linear(block, OUT, NULL, t->gated, dy);
    struct linear_gradients dlast = block_gradients(block, &last, dy, SET, t->dout);
    device->linear.backward(device, &last, &dlast);
    device->recurrence.gated_norm_backward(device, &norm, t->dout);
    device->linear.lora_gradients(device, &last, &dlast);

    device->recurrence.delta_rule_backward(device, &rule, &d);
    device->recurrence.convolve_backward(device, &convolution, t->dqkv);
    block_project_backward(block, Q, block->pass->normed, t->qkvz, SET, dx);
    block_project_backward(block, A, block->pass->normed, t->dab, ADD, dx);
}

const struct block_kind delta_block = {"delta", 4, settings_table, describe, check_device, allocate, forward, backward};
