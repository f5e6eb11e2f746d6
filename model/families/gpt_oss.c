/* OpenAI's gpt-oss: attention with sinks, a sliding window in every other layer and YaRN, and experts with biases and a
 * clamped SwiGLU. */
#include "model/blocks/experts.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/blocks/window.h"
#include "model/family.h"
#include "model/json_file.h"

static bool read_attention(const json_t *json, const struct model_config *config, struct attention_settings *out,
                           struct error *err)
{
    json_t *yarn = json_pack("{ss sf sb si}", "rope_type", "yarn", "factor", 32.0, "truncate", false,
                             "original_max_position_embeddings", 4096);
    struct attention_defaults defaults = {8, 64, {150000, .parameters = yarn}};
    defaults.obeys_attention_bias = json_member(json, "attention_bias") != NULL;
    *out = (struct attention_settings){.qkv_bias = true, .output_bias = true, .sinks = true};
    bool ok = yarn ? attention_read(json, config, defaults, out, err) : fail(err, ERROR_SERVER, "out of memory");
    json_decref(yarn);
    return ok;
}

static bool read_activation(const json_t *json, struct activation_function *out, struct error *err)
{
    double alpha, limit;
    if (!activation_read(json, "hidden_act", ACTIVATION_SWIGLU, out, err) ||
        !json_read_positive(json, "swiglu_alpha", 1.702, &alpha, err) ||
        !json_read_positive(json, "swiglu_limit", 7, &limit, err))
        return false;
    if (out->kind != ACTIVATION_SWIGLU)
        return fail(err, ERROR_USER, "hidden_act must be silu in this family");
    *out = (struct activation_function){ACTIVATION_CLAMPED_SWIGLU, (float)alpha, (float)limit};
    return true;
}

static bool read_experts(const json_t *json, struct experts_settings *out, struct error *err)
{
    const char *count = json_member(json, "num_experts") ? "num_experts" : "num_local_experts";
    *out = (struct experts_settings){.normalizes = true, .has_bias = true, .interleaved = true};
    return json_read_bounded(json, count, 128, MAX_EXPERTS, &out->experts, err) &&
           json_read_bounded(json, "num_experts_per_tok", 4, out->experts, &out->experts_per_token, err) &&
           json_read_bounded(json, "intermediate_size", 2880, MAX_EXPERT_SIZE, &out->size, err) &&
           read_activation(json, &out->activation, err);
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_settings attention;
    struct experts_settings experts;
    double epsilon;
    if (!json_read_positive(json, "rms_norm_eps", 1e-5, &epsilon, err) ||
        !read_attention(json, config, &attention, err) || !read_experts(json, &experts, err))
        return false;
    config->norm_epsilon = (float)epsilon;

    struct layer_set all = config_all_layers(config);
    struct window_defaults windows = {128, config_other_layers(config, layer_types_every(config, 2)),
                                      .adapter_module = "attn"};
    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    if (!window_add_attention(json, config, &attention, windows, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    config_add_block(config, &experts_block, "mlp", &experts, all);
    output_add(config, "norm");
    return true;
}

const struct family gpt_oss_family = {{"gpt_oss", "GptOssForCausalLM"}, .default_context_length = 131072, read_config};
