/* Qwen3.5, whose architecture Qwen3.6 and 3.8 share: most layers have Gated DeltaNet in place of attention. */
#include "model/families/qwen3_5.h"

#include "base/text.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/json_file.h"

bool qwen3_5_read_token_mixers(const json_t *json, int default_key_heads, double default_rope_fraction,
                               const char *attention_type, struct model_config *config, struct token_mixers *out,
                               struct error *err)
{
    struct attention_defaults defaults = {
        default_key_heads, 256, {.fraction = default_rope_fraction}, .obeys_attention_bias = true};
    const char *activation = json_text_member(json, "hidden_act", NULL);
    if (activation && !text_equal(activation, "silu") && !text_equal(activation, "swish"))
        return fail(err, ERROR_USER, "hidden_act %s is not supported in Gated DeltaNet, only silu", activation);
    int interval;
    *out = (struct token_mixers){.attention = {.head_norms = true, .gated = true}};
    if (!attention_read(json, config, defaults, &out->attention, err) || !delta_read(json, &out->delta, err) ||
        !json_read_size(json, "full_attention_interval", 4, &interval, err))
        return false;
    struct layer_type types[] = {{"linear_attention", config_other_layers(config, layer_types_every(config, interval))},
                                 {"full_attention"},
                                 {attention_type},
                                 {0}};
    if (!layer_types_read(json, "layer_types", config, types, err))
        return false;
    out->delta_layers = types[0].layers;
    config->zero_centered_norms = true;
    return true;
}

void token_mixers_add(struct model_config *config, const struct token_mixers *mixers)
{
    config_add_block(config, &attention_block, "self_attn", &mixers->attention,
                     config_other_layers(config, mixers->delta_layers));
    config_add_block(config, &delta_block, "linear_attn", &mixers->delta, mixers->delta_layers);
}

bool qwen3_5_add_token_mixers(const json_t *json, int default_key_heads, struct model_config *config, struct error *err)
{
    struct token_mixers mixers;
    if (!qwen3_5_read_token_mixers(json, default_key_heads, 0.25, NULL, config, &mixers, err))
        return false;
    config_add_block(config, &norm_block, "input_layernorm", NULL, config_all_layers(config));
    token_mixers_add(config, &mixers);
    return true;
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct mlp_settings mlp = {0};
    if (!qwen3_5_add_token_mixers(json, 4, config, err) || !mlp_read(json, "intermediate_size", &mlp, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, config_all_layers(config));
    config_add_block(config, &mlp_block, "mlp", &mlp, config_all_layers(config));
    output_add(config, "norm");
    return true;
}

const struct family qwen3_5_family = {
    .name = {"qwen3_5_text", "Qwen3_5ForCausalLM"},
    .multimodal = {"qwen3_5", "Qwen3_5ForConditionalGeneration"},
    .has_vision = true,
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = read_config,
};
