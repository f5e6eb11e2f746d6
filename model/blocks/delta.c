#include "model/blocks/delta.h"

#include "base/text.h"
#include "model/blocks/attention.h"
#include "model/blocks/recurrent.h"
#include "model/json_file.h"

static const struct setting settings_table[] = {
    SETTING("delta_heads", delta_settings, value_heads),
    SETTING("delta_key_heads", delta_settings, key_heads),
    SETTING("delta_key_size", delta_settings, key_size),
    SETTING("delta_value_size", delta_settings, value_size),
    SETTING("delta_sigmoid_gate", delta_settings, sigmoid_gate),
    {0},
};

bool delta_read(const json_t *json, struct delta_settings *out, struct error *err)
{
    if (!json_read_bounded(json, "linear_num_value_heads", 32, MAX_HEADS, &out->value_heads, err) ||
        !json_read_size(json, "linear_num_key_heads", 16, &out->key_heads, err) ||
        !json_read_bounded(json, "linear_key_head_dim", 128, MAX_HEAD_SIZE, &out->key_size, err) ||
        !json_read_bounded(json, "linear_value_head_dim", 128, MAX_HEAD_SIZE, &out->value_size, err) ||
        !recurrent_check_taps(json, "linear_conv_kernel_dim", err))
        return false;
    return out->value_heads % out->key_heads == 0 ||
           fail(err, ERROR_USER, "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                out->value_heads, out->key_heads);
}

bool delta_read_output_gate(const json_t *json, struct delta_settings *out, struct error *err)
{
    const json_t *type = json_member(json, "output_gate_type");
    out->sigmoid_gate = text_equal(json_string_value(type), "sigmoid");
    return !type || out->sigmoid_gate || text_equal(json_string_value(type), "silu") ||
           fail(err, ERROR_USER, "output_gate_type must be silu or sigmoid");
}

static bool check_device(const void *settings, const struct device *device, struct error *err)
{
    const struct delta_settings *s = settings;
    return MAX(s->key_size, s->value_size) <= device->max_state_size ||
           fail(err, ERROR_USER,
                "on a GPU, linear_key_head_dim and linear_value_head_dim may be %d at most: use --device cpu",
                device->max_state_size);
}

static struct head_split heads_of(const struct delta_settings *s, struct split split)
{
    return split_heads(split, s->value_heads, s->key_heads, s->key_size);
}

static struct scan_shape shape_of(const struct delta_settings *s, struct split split)
{
    return (struct scan_shape){heads_of(s, split).shape, s->value_size};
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
        t[TAPS + part] = recurrent_taps_spec(&t[Q + part], part * keys, 2 * keys + values);
    }
    t[RATES] = vector_spec("A_log", s->value_heads, heads.queries, RANDOM_RATES);
    t[BIASES] = vector_spec("dt_bias", s->value_heads, heads.queries, RANDOM_BIASES);
    t[NORM] = norm_spec("norm.weight", s->value_size, false);
    out->cache.state_floats = recurrent_state_floats(shape_of(s, split));
    out->max_ranks = s->value_heads;
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct delta_settings *s = block->settings;
    struct recurrent_form form = {SCAN_DELTA, shape_of(s, block_split(block)),
                                  s->sigmoid_gate ? NORM_THEN_SIGMOID : NORM_THEN_SILU, s->value_size};
    recurrent_allocate(block, form, kept, scratch);
}

const struct block_kind delta_block = {"delta",      4,        settings_table,    describe,
                                       check_device, allocate, recurrent_forward, recurrent_backward};
