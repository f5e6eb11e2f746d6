#include "model/blocks/mamba.h"

#include "base/text.h"
#include "model/blocks/attention.h"
#include "model/blocks/recurrent.h"
#include "model/json_file.h"

#include <float.h>

static const struct setting settings_table[] = {
    SETTING("mamba_heads", mamba_settings, heads),
    SETTING("mamba_head_size", mamba_settings, head_size),
    SETTING("mamba_state_size", mamba_settings, state_size),
    SETTING("mamba_groups", mamba_settings, groups),
    SETTING("mamba_min_step", mamba_settings, min_step),
    SETTING("mamba_max_step", mamba_settings, max_step),
    SETTING("mamba_convolution_bias", mamba_settings, has_convolution_bias),
    UNHASHED_SETTING(mamba_settings, has_bias), /* biases are hashed from the tensor list */
    {0},
};

/* Returns the key that counts. As in transformers, an older name wins over the newer. */
static const char *key_in_use(const json_t *json, const char *key, const char *older_key)
{
    return json_member(json, older_key) ? older_key : key;
}

/* transformers writes infinity as {"__float__": "Infinity"}. It used to write a bare Infinity, which is read as null.
 */
static bool is_infinity(const json_t *value)
{
    return json_is_null(value) || text_equal(json_text_member(value, "__float__", NULL), "Infinity");
}

static bool read_step_limits(const json_t *json, struct mamba_settings *out, struct error *err)
{
    const char *key = key_in_use(json, "time_step_limit", "mamba_dt_limit");
    const json_t *limits = json_member(json, key), *low = json_array_get(limits, 0), *high = json_array_get(limits, 1);
    double min = json_number_value(low), max = json_is_number(high) ? json_number_value(high) : INFINITY;
    bool is_pair = json_array_size(limits) == 2 && json_is_number(low) && (json_is_number(high) || is_infinity(high));
    if (limits && !(is_pair && min >= 0 && min <= MIN(max, FLT_MAX)))
        return fail(err, ERROR_USER, "%s must be a lower and an upper limit, which are not negative", key);
    out->min_step = (float)min;
    out->max_step = max > FLT_MAX ? INFINITY : (float)max;
    return true;
}

bool mamba_read(const json_t *json, struct mamba_settings *out, struct error *err)
{
    const char *groups = key_in_use(json, "n_groups", "mamba_n_groups");
    const char *bias = key_in_use(json, "use_conv_bias", "mamba_conv_bias");
    const char *activation = json_text_member(json, "mamba_hidden_act", NULL);
    out->has_convolution_bias = true;
    if (!json_read_bounded(json, "mamba_num_heads", 128, MAX_HEADS, &out->heads, err) ||
        !json_read_bounded(json, "mamba_head_dim", 64, MAX_HEAD_SIZE, &out->head_size, err) ||
        !json_read_bounded(json, "ssm_state_size", 128, MAX_HEAD_SIZE, &out->state_size, err) ||
        !json_read_size(json, groups, 8, &out->groups, err) || !json_read_flag(json, "use_bias", &out->has_bias, err) ||
        (json_member(json, bias) && !json_read_flag(json, bias, &out->has_convolution_bias, err)) ||
        !recurrent_check_taps(json, key_in_use(json, "conv_kernel", "mamba_d_conv"), err) ||
        !read_step_limits(json, out, err))
        return false;
    if (activation && !text_equal(activation, "silu") && !text_equal(activation, "swish"))
        return fail(err, ERROR_USER, "mamba_hidden_act %s is not supported", activation);
    return out->heads % out->groups == 0 ||
           fail(err, ERROR_USER, "mamba_num_heads (%d) is not a multiple of %s (%d)", out->heads, groups, out->groups);
}

static bool check_device(const void *settings, const struct device *device, struct error *err)
{
    const struct mamba_settings *s = settings;
    return s->state_size <= device->max_state_size ||
           fail(err, ERROR_USER, "on a GPU, ssm_state_size may be %d at most: use --device cpu",
                device->max_state_size);
}

static struct scan_shape shape_of(const struct mamba_settings *s, struct split split)
{
    int groups = split_range(split, s->groups).count, group = s->heads / s->groups;
    return (struct scan_shape){{groups * group, groups, s->state_size, group}, s->head_size};
}

/* The scan's q, k, v and a are Mamba's C, B, x and dt. The stored in_proj has the rows of z, x, B, C and dt in that
 * order, and the convolution has the channels of x, B and C. Hosted Tinker adapts only z and x, each on its own. */
static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct mamba_settings *s = settings;
    struct range groups = split_range(split, s->groups), heads = range_scale(groups, s->heads / s->groups);
    struct range own_keys = range_scale(groups, s->state_size), own_values = range_scale(heads, s->head_size);
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size, keys = s->groups * s->state_size, values = s->heads * s->head_size;
    int channels = values + 2 * keys;
    t[Q] = column_parallel("c_proj", LORA_FROZEN, keys, hidden, own_keys);
    t[K] = column_parallel("b_proj", LORA_FROZEN, keys, hidden, own_keys);
    t[V] = column_parallel("x_proj", LORA_ATTENTION, values, hidden, own_values);
    t[Z] = column_parallel("gate_proj", LORA_ATTENTION, values, hidden, own_values);
    t[OUT] = row_parallel("out_proj", LORA_ATTENTION, hidden, values, own_values);
    t[A] = column_parallel("dt_proj", LORA_FROZEN, s->heads, hidden, heads);
    t[K].fused = t[V].fused = t[Z].fused = t[A].fp32_output = true;
    const int first_rows[] = {
        [Z] = 0, [V] = values, [K] = 2 * values, [Q] = 2 * values + keys, [A] = values + channels};
    for (int i = Q; i <= A; i++) {
        t[i].has_bias = s->has_bias;
        if (i != OUT)
            t[i].stack = (struct stack){"in_proj.weight", first_rows[i], values + channels + s->heads};
    }
    for (int part = 0; part < 3; part++) {
        int first = first_rows[Q + part] - values;
        struct range own = {first + t[Q + part].shard.outputs.first, t[Q + part].shard.outputs.count};
        t[TAPS + part] = recurrent_taps_spec(&t[Q + part], first, channels);
        if (s->has_convolution_bias)
            t[CONVOLUTION_BIASES + part] = vector_spec("conv1d.bias", channels, own, RANDOM_BIASES);
    }
    struct distribution near_one = {1, RANDOM_BIASES.amplitude};
    t[RATES] = vector_spec("A_log", s->heads, heads, RANDOM_RATES);
    t[BIASES] = vector_spec("dt_bias", s->heads, heads, RANDOM_BIASES);
    t[SKIPS] = vector_spec("D", s->heads, heads, near_one);
    t[NORM] = vector_spec("norm.weight", values, own_values, near_one);
    out->cache.state_floats = recurrent_state_floats(shape_of(s, split));
    out->max_ranks = s->groups;
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct mamba_settings *s = block->settings;
    struct recurrent_form form = {
        .rule = SCAN_MAMBA,
        .shape = shape_of(s, block_split(block)),
        .gate = SILU_THEN_NORM,
        .norm_size = s->heads / s->groups * s->head_size,
        .min_step = s->min_step,
        .max_step = s->max_step,
    };
    recurrent_allocate(block, form, kept, scratch);
}

const struct block_kind mamba_block = {"mamba",      160,      settings_table,    describe,
                                       check_device, allocate, recurrent_forward, recurrent_backward};
