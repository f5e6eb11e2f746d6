/* Qwen3.5, whose architecture Qwen3.6 and 3.8 share: most layers have Gated DeltaNet in place of attention. */
#include "model/families/qwen3_5.h"

#include "model/blocks/attention.h"
#include "model/blocks/delta.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/json_file.h"

bool qwen3_5_add_token_mixers(const json_t *json, int default_key_heads, struct model_config *config, struct error *err)
{
    struct attention_defaults defaults = {default_key_heads, 256, {.fraction = 0.25}, .obeys_attention_bias = true};
    struct attention_settings attention = {.head_norms = true, .gated = true};
    struct delta_settings delta = {0};
    int interval;
    if (!attention_read(json, config, defaults, &attention, err) || !delta_read(json, &delta, err) ||
        !json_read_size(json, "full_attention_interval", 4, &interval, err))
        return false;
    struct layer_set full = layer_types_every(config, interval);
    struct layer_type types[] = {
        {"full_attention", full}, {"linear_attention", config_other_layers(config, full)}, {0}};
    if (!layer_types_read(json, "layer_types", config, types, err))
        return false;

    config->zero_centered_norms = true;
    config_add_block(config, &norm_block, "input_layernorm", NULL, config_all_layers(config));
    config_add_block(config, &attention_block, "self_attn", &attention, types[0].layers);
    config_add_block(config, &delta_block, "linear_attn", &delta, types[1].layers);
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
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = read_config,
};
