#include "model/files/config_file.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/files/json_file.h"

#include <math.h>

#define LARGEST_SIZE (1 << 24)

/* A family is a variation on the one transformer. Its defaults are those of its class in transformers. */
static const struct family {
    const char *name, *architecture;
    bool head_norms, qkv_bias;
    bool obeys_attention_bias, obeys_mlp_bias;
    int default_key_heads, default_head_size; /* 0 to derive it */
    int default_context_length;
} families[] = {
    {"llama", "LlamaForCausalLM", .obeys_attention_bias = true, .obeys_mlp_bias = true, .default_context_length = 2048},
    {"qwen2", "Qwen2ForCausalLM", .qkv_bias = true, .default_key_heads = 32, .default_context_length = 32768},
    {"qwen3", "Qwen3ForCausalLM", .head_norms = true, .obeys_attention_bias = true, .default_key_heads = 32,
     .default_head_size = 128, .default_context_length = 32768},
};

/* A fallback of 0 makes the key required. */
static bool read_size(const json_t *json, const char *key, int fallback, int *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    double number = value ? json_number_value(value) : fallback;
    if (number < 1 || number > LARGEST_SIZE || number != floor(number))
        return fail(err, ERROR_USER, "%s must be a whole number from 1 to %d", key, LARGEST_SIZE);
    *out = (int)number;
    return true;
}

static bool read_positive(const json_t *json, const char *key, double fallback, double *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    *out = value ? json_number_value(value) : fallback;
    return (*out > 0 && *out < 1e30) || fail(err, ERROR_USER, "%s must be a positive number", key);
}

static bool read_flag(const json_t *json, const char *key, bool *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    *out = json_is_true(value);
    return !value || json_is_boolean(value) || fail(err, ERROR_USER, "%s must be true or false", key);
}

static const char *text_member(const json_t *json, const char *key, const char *older_key)
{
    const json_t *value = json_member(json, key);
    return json_string_value(value || !older_key ? value : json_member(json, older_key));
}

static const struct family *find_family(const json_t *json, struct error *err)
{
    const char *type = text_member(json, "model_type", NULL);
    const char *architecture = json_string_value(json_array_get(json_member(json, "architectures"), 0));
    char known[128] = "";
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const struct family *family = &families[i];
        if ((type || architecture) && (!type || text_equal(type, family->name)) &&
            (!architecture || text_equal(architecture, family->architecture)))
            return family;
        text_append(known, sizeof known, "%s%s", i ? ", " : "", family->architecture);
    }
    error_set(err, ERROR_USER, "the architecture %s (model_type %s) is not supported; these are: %s",
              architecture ? architecture : "without a name", type ? type : "missing", known);
    return NULL;
}

static bool refuse_what_we_lack(const json_t *json, const struct model_config *config, struct error *err)
{
    const json_t *quantization = json_member(json, "quantization_config");
    if (quantization) {
        const char *method = text_member(quantization, "quant_method", NULL);
        return fail(err, ERROR_USER,
                    "quantized weights (%s) are not supported: use the model's bf16, fp16 or fp32 release",
                    method ? method : "unnamed method");
    }
    const char *activation = text_member(json, "hidden_act", NULL);
    if (activation && !text_equal(activation, "silu") && !text_equal(activation, "swish"))
        return fail(err, ERROR_USER, "hidden_act %s is not supported", activation);

    const json_t *types = json_member(json, "layer_types"), *type;
    size_t index;
    json_array_foreach (types, index, type)
        if (!text_equal(json_string_value(type), "full_attention"))
            return fail(err, ERROR_USER, "layer_types: %s is not supported",
                        json_is_string(type) ? json_string_value(type) : "this value");
    const json_t *first_windowed = json_member(json, "max_window_layers");
    if (!types && json_is_true(json_member(json, "use_sliding_window")) &&
        json_integer_value(first_windowed) < config->layers)
        return fail(err, ERROR_USER, "use_sliding_window is not supported");
    return true;
}

/* Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between. */
static bool scale_llama3(const json_t *rope, struct model_config *config, struct error *err)
{
    double factor, low, high, original;
    if (!read_positive(rope, "factor", 0, &factor, err) || !read_positive(rope, "low_freq_factor", 0, &low, err) ||
        !read_positive(rope, "high_freq_factor", 0, &high, err) ||
        !read_positive(rope, "original_max_position_embeddings", config->context_length, &original, err))
        return false;
    for (int i = 0; i < config->head_size / 2; i++) {
        double frequency = config->rope_frequencies[i], turns = original * frequency / (2 * M_PI);
        double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
        config->rope_frequencies[i] = (float)(frequency * (kept + (1 - kept) / factor));
    }
    return true;
}

static bool scale_linear(const json_t *rope, struct model_config *config, struct error *err)
{
    double factor;
    if (!read_positive(rope, "factor", 0, &factor, err))
        return false;
    for (int i = 0; i < config->head_size / 2; i++)
        config->rope_frequencies[i] /= (float)factor;
    return true;
}

static bool read_rope(const json_t *json, struct model_config *config, struct error *err)
{
    const json_t *rope = json_member(json, "rope_scaling");
    if (!rope)
        rope = json_member(json, "rope_parameters");
    double base, share;
    if (!read_positive(json, "rope_theta", 10000, &base, err) ||
        !read_positive(json_member(json, "rope_parameters"), "rope_theta", base, &base, err) ||
        !read_positive(rope, "rope_theta", base, &base, err) ||
        !read_positive(json, "partial_rotary_factor", 1, &share, err) ||
        !read_positive(rope, "partial_rotary_factor", share, &share, err))
        return false;
    if (share != 1)
        return fail(err, ERROR_USER, "partial_rotary_factor %g is not supported", share);
    for (int i = 0; i < config->head_size / 2; i++)
        config->rope_frequencies[i] = 1 / powf((float)base, (float)(2 * i) / (float)config->head_size);

    const char *type = text_member(rope, "rope_type", "type");
    if (text_equal(type, "llama3"))
        return scale_llama3(rope, config, err);
    if (text_equal(type, "linear"))
        return scale_linear(rope, config, err);
    return !type || text_equal(type, "default") ||
           fail(err, ERROR_USER, "the RoPE type %s is not supported; these are: default, linear, llama3", type);
}

static bool read_shape(const json_t *json, const struct family *family, struct model_config *config, struct error *err)
{
    if (!read_size(json, "num_hidden_layers", 0, &config->layers, err) ||
        !read_size(json, "hidden_size", 0, &config->hidden_size, err) ||
        !read_size(json, "intermediate_size", 0, &config->mlp_size, err) ||
        !read_size(json, "vocab_size", 0, &config->vocab_size, err) ||
        !read_size(json, "num_attention_heads", 0, &config->query_heads, err) ||
        !read_size(json, "max_position_embeddings", family->default_context_length, &config->context_length, err))
        return false;
    bool derive_key_heads = !family->default_key_heads || json_is_null(json_object_get(json, "num_key_value_heads"));
    int head_size = family->default_head_size ? family->default_head_size : config->hidden_size / config->query_heads;
    if (!read_size(json, "num_key_value_heads", derive_key_heads ? config->query_heads : family->default_key_heads,
                   &config->key_heads, err) ||
        !read_size(json, "head_dim", head_size, &config->head_size, err))
        return false;
    if (config->layers > 4096 || config->query_heads > 4096)
        return fail(err, ERROR_USER, "num_hidden_layers and num_attention_heads may be 4096 at most");
    if (config->query_heads % config->key_heads != 0)
        return fail(err, ERROR_USER, "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                    config->query_heads, config->key_heads);
    return (config->head_size % 2 == 0 && config->head_size <= MAX_HEAD_SIZE) ||
           fail(err, ERROR_USER, "head_dim (%d) must be even, and %d at most", config->head_size, MAX_HEAD_SIZE);
}

static bool read_layers(const json_t *json, const struct family *family, struct model_config *config, struct error *err)
{
    bool attention_bias, mlp_bias;
    double epsilon;
    if (!read_flag(json, "attention_bias", &attention_bias, err) || !read_flag(json, "mlp_bias", &mlp_bias, err) ||
        !read_flag(json, "tie_word_embeddings", &config->tied_embeddings, err) ||
        !read_positive(json, "rms_norm_eps", 1e-6, &epsilon, err))
        return false;
    config->norm_epsilon = (float)epsilon;
    config->head_norms = family->head_norms;
    for (int p = PROJECTION_Q; p <= PROJECTION_O; p++)
        config->has_bias[p] =
            (attention_bias && family->obeys_attention_bias) || (family->qkv_bias && p != PROJECTION_O);
    for (int p = PROJECTION_GATE; p <= PROJECTION_DOWN; p++)
        config->has_bias[p] = mlp_bias && family->obeys_mlp_bias;
    const char *dtype = text_member(json, "dtype", "torch_dtype");
    config->dtype = text_equal(dtype, "float32") ? DTYPE_F32 : text_equal(dtype, "float16") ? DTYPE_F16 : DTYPE_BF16;
    return true;
}

static bool add_end_token(const json_t *token, struct model_config *config, struct error *err)
{
    if (!json_is_integer(token))
        return fail(err, ERROR_USER, "eos_token_id must be a token id or a list of them");
    json_int_t id = json_integer_value(token);
    bool needless = id < 0 || id >= config->vocab_size; /* it can never be sampled */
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
    const struct family *family = find_family(json, err);
    bool ok = family && read_shape(json, family, out, err) && refuse_what_we_lack(json, out, err) &&
              read_layers(json, family, out, err) && read_rope(json, out, err) && add_end_tokens(json, out, err);
    json_decref(json);
    if (!ok)
        return fail_within(err, "%s/config.json", directory);
    text_copy(out->family, sizeof out->family, family->name);
    return read_generation_config(directory, out, err);
}
