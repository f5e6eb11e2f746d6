#include "model/files/config_file.h"

#include "base/json.h"
#include "base/text.h"
#include "model/files/families.h"
#include "model/files/json_file.h"
#include "model/files/rope.h"

#define MAX_HEADS 4096
#define MAX_EXPERTS 4096
#define MAX_EXPERT_SIZE (1 << 16)

static bool refuse_quantization(const json_t *json, struct error *err)
{
    const json_t *quantization = json_member(json, "quantization_config");
    const char *method = json_text_member(quantization, "quant_method", NULL);
    return !quantization ||
           fail(err, ERROR_USER, "quantized weights (%s) are not supported: use the model's bf16, fp16 or fp32 release",
                method ? method : "unnamed method");
}

static bool refuse_unsupported(const json_t *json, const struct model_config *config, struct error *err)
{
    const char *activation = json_text_member(json, "hidden_act", NULL);
    if (activation && !text_equal(activation, "silu") && !text_equal(activation, "swish"))
        return fail(err, ERROR_USER, "hidden_act %s is not supported", activation);
    const json_t *first_windowed = json_member(json, "max_window_layers");
    if (!json_member(json, "layer_types") && json_is_true(json_member(json, "use_sliding_window")) &&
        (config->experts > 0 || json_integer_value(first_windowed) < config->layers))
        return fail(err, ERROR_USER, "use_sliding_window is not supported");
    return refuse_quantization(json, err);
}

static bool read_bounded(const json_t *json, const char *key, int fallback, int maximum, int *out, struct error *err)
{
    return json_read_size(json, key, fallback, out, err) &&
           (*out <= maximum || fail(err, ERROR_USER, "%s may be %d at most", key, maximum));
}

static bool read_dimensions(const json_t *json, const struct family *family, struct model_config *config,
                            struct error *err)
{
    double epsilon;
    if (!read_bounded(json, "num_hidden_layers", 0, MAX_LAYERS, &config->layers, err) ||
        !json_read_size(json, "hidden_size", 0, &config->hidden_size, err) ||
        !json_read_size(json, "vocab_size", 0, &config->vocab_size, err) ||
        !json_read_size(json, "max_position_embeddings", family->default_context_length, &config->context_length,
                        err) ||
        !json_read_positive(json, "rms_norm_eps", 1e-6, &epsilon, err))
        return false;
    config->norm_epsilon = (float)epsilon;
    config->zero_centered_norms = family->zero_centered_norms;
    config->blocks[config->layers] = 1 << BLOCK_OUTPUT;
    return true;
}

static bool read_attention(const json_t *json, const struct family *family, struct model_config *config,
                           struct error *err)
{
    bool bias;
    if (!read_bounded(json, "num_attention_heads", 0, MAX_HEADS, &config->query_heads, err) ||
        !json_read_flag(json, "attention_bias", &bias, err))
        return false;
    bool derive_key_heads = !family->default_key_heads || json_is_null(json_object_get(json, "num_key_value_heads"));
    int head_size = family->default_head_size ? family->default_head_size : config->hidden_size / config->query_heads;
    if (!json_read_size(json, "num_key_value_heads", derive_key_heads ? config->query_heads : family->default_key_heads,
                        &config->key_heads, err) ||
        !read_bounded(json, "head_dim", head_size, MAX_HEAD_SIZE, &config->head_size, err))
        return false;
    if (config->query_heads % config->key_heads != 0)
        return fail(err, ERROR_USER, "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                    config->query_heads, config->key_heads);
    if (config->head_size % 2 != 0)
        return fail(err, ERROR_USER, "head_dim (%d) must be even", config->head_size);
    config->head_norms = family->head_norms;
    config->gated_attention = family->gated_attention;
    for (int p = PROJECTION_Q; p <= PROJECTION_O; p++)
        config->has_bias[p] = (bias && family->obeys_attention_bias) || (family->qkv_bias && p != PROJECTION_O);
    return rope_read(json, family->rotary_fraction > 0 ? family->rotary_fraction : 1, config, err);
}

static bool read_delta(const json_t *json, struct model_config *config, struct error *err)
{
    int taps;
    if (!read_bounded(json, "linear_num_value_heads", 32, MAX_HEADS, &config->delta_heads, err) ||
        !json_read_size(json, "linear_num_key_heads", 16, &config->delta_key_heads, err) ||
        !read_bounded(json, "linear_key_head_dim", 128, MAX_HEAD_SIZE, &config->delta_key_size, err) ||
        !read_bounded(json, "linear_value_head_dim", 128, MAX_HEAD_SIZE, &config->delta_value_size, err) ||
        !json_read_size(json, "linear_conv_kernel_dim", CONVOLUTION_TAPS, &taps, err))
        return false;
    if (taps != CONVOLUTION_TAPS)
        return fail(err, ERROR_USER, "linear_conv_kernel_dim %d is not supported, only %d", taps, CONVOLUTION_TAPS);
    return config->delta_heads % config->delta_key_heads == 0 ||
           fail(err, ERROR_USER, "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                config->delta_heads, config->delta_key_heads);
}

static bool read_layer_types(const json_t *json, const struct family *family, struct model_config *config,
                             struct error *err)
{
    const json_t *types = json_member(json, "layer_types");
    int interval = 1;
    if (family->has_delta_layers &&
        (!json_read_size(json, "full_attention_interval", 4, &interval, err) || !read_delta(json, config, err)))
        return false;
    for (int layer = 0; layer < config->layers; layer++) {
        const char *usual = (layer + 1) % interval == 0 ? "full_attention" : "linear_attention";
        const char *type = types ? json_string_value(json_array_get(types, (size_t)layer)) : usual;
        bool is_delta = family->has_delta_layers && text_equal(type, "linear_attention");
        if (!type)
            return fail(err, ERROR_USER, "layer_types must name the type of each of the %d layers", config->layers);
        if (!is_delta && !text_equal(type, "full_attention"))
            return fail(err, ERROR_USER, "layer_types: %s is not supported", type);
        config->blocks[layer] = is_delta ? 1 << BLOCK_DELTA : 1 << BLOCK_ATTENTION;
    }
    return true;
}

static bool read_experts(const json_t *json, const struct family *family, struct model_config *config,
                         struct error *err)
{
    const char *count = json_member(json, "num_local_experts") ? "num_local_experts" : "num_experts";
    int step;
    if (!read_bounded(json, count, 0, MAX_EXPERTS, &config->experts, err) ||
        !read_bounded(json, "num_experts_per_tok", 8, config->experts, &config->experts_per_token, err) ||
        !read_bounded(json, "moe_intermediate_size", 0, MAX_EXPERT_SIZE, &config->expert_size, err) ||
        !json_read_flag(json, "norm_topk_prob", &config->normalized_routing, err) ||
        !json_read_size(json, "decoder_sparse_step", 1, &step, err))
        return false;
    config->normalized_routing = config->normalized_routing || family->has_shared_expert;
    for (int layer = 0; layer < config->layers; layer++) {
        bool sparse = (layer + 1) % step == 0;
        const json_t *dense;
        size_t index;
        json_array_foreach (json_member(json, "mlp_only_layers"), index, dense)
            sparse = sparse && json_number_value(dense) != layer;
        if (sparse || family->has_shared_expert)
            config->blocks[layer] |= (uint8_t)(1 << BLOCK_EXPERTS | family->has_shared_expert << BLOCK_SHARED_EXPERT);
    }
    return true;
}

static bool read_mlps(const json_t *json, const struct family *family, struct model_config *config, struct error *err)
{
    bool bias;
    if (!json_read_flag(json, "mlp_bias", &bias, err) ||
        (family->has_experts && !read_experts(json, family, config, err)))
        return false;
    for (int p = PROJECTION_GATE; p <= PROJECTION_DOWN; p++)
        config->has_bias[p] = bias && family->obeys_mlp_bias;
    for (int layer = 0; layer < config->layers; layer++)
        if (!config_has(config, layer, BLOCK_EXPERTS))
            config->blocks[layer] |= 1 << BLOCK_MLP;
    if (family->has_shared_expert)
        return json_read_size(json, "shared_expert_intermediate_size", 0, &config->mlp_size, err);
    return config_count(config, BLOCK_MLP, config->layers) == 0 ||
           json_read_size(json, "intermediate_size", 0, &config->mlp_size, err);
}

/* Reads the dtype and whether embeddings are tied. A multimodal checkpoint has these settings beside its text_config,
 * within it, or in both places. */
static bool read_weight_format(const json_t *json, const json_t *text, struct model_config *config, struct error *err)
{
    const char *dtype = json_text_member(text, "dtype", "torch_dtype"), *tied = "tie_word_embeddings";
    dtype = dtype ? dtype : json_text_member(json, "dtype", "torch_dtype");
    config->dtype = text_equal(dtype, "float32") ? DTYPE_F32 : text_equal(dtype, "float16") ? DTYPE_F16 : DTYPE_BF16;
    return refuse_quantization(json, err) &&
           json_read_flag(json_member(json, tied) ? json : text, tied, &config->tied_embeddings, err);
}

static bool add_end_token(const json_t *token, struct model_config *config, struct error *err)
{
    if (!json_is_integer(token))
        return fail(err, ERROR_USER, "eos_token_id must be a token id or a list of them");
    json_int_t id = json_integer_value(token);
    bool needless = id < 0 || id >= config->vocab_size; /* such a token can never be sampled */
    for (int i = 0; i < config->end_token_count; i++)
        needless = needless || config->end_tokens[i] == id;
    if (needless)
        return true;
    if (config->end_token_count == MAX_END_TOKENS)
        return fail(err, ERROR_USER, "eos_token_id lists more than %d tokens", MAX_END_TOKENS);
    config->end_tokens[config->end_token_count++] = (int32_t)id;
    return true;
}

static bool add_end_tokens(const json_t *json, struct model_config *config, struct error *err)
{
    const json_t *tokens = json_member(json, "eos_token_id"), *token;
    size_t index;
    json_array_foreach (tokens, index, token)
        if (!add_end_token(token, config, err))
            return false;
    return !tokens || json_is_array(tokens) || add_end_token(tokens, config, err);
}

static bool read_generation_config(const char *directory, struct model_config *config, struct error *err)
{
    json_t *json = json_file_read(directory, "generation_config.json", err);
    if (!json)
        return err->kind == ERROR_NOT_FOUND;
    bool ok = add_end_tokens(json, config, err) || fail_within(err, "%s/generation_config.json", directory);
    json_decref(json);
    return ok;
}

bool config_file_read(const char *directory, struct model_config *out, struct error *err)
{
    memset(out, 0, sizeof *out);
    json_t *json = json_file_read(directory, "config.json", err);
    if (!json)
        return false;
    const struct family *family = family_find(json, err);
    const json_t *text =
        family && family->multimodal_name && json_member(json, "text_config") ? json_member(json, "text_config") : json;
    bool ok = family && read_dimensions(text, family, out, err) && read_attention(text, family, out, err) &&
              read_layer_types(text, family, out, err) && read_mlps(text, family, out, err) &&
              refuse_unsupported(text, out, err) && read_weight_format(json, text, out, err) &&
              add_end_tokens(text, out, err) && add_end_tokens(json, out, err);
    json_decref(json);
    if (!ok)
        return fail_within(err, "%s/config.json", directory);
    text_copy(out->family, sizeof out->family, family->multimodal_name ? family->multimodal_name : family->name);
    return read_generation_config(directory, out, err);
}
