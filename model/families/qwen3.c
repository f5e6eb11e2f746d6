/* Qwen3: Llama with a norm on each head of q and k. */
#include "model/blocks/attention.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/family.h"

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_defaults defaults = {.key_heads = 32, .head_size = 128, .obeys_attention_bias = true};
    struct attention_settings attention = {.head_norms = true};
    struct mlp_settings mlp = {0};
    if (!attention_read(json, config, defaults, &attention, err) || !mlp_read(json, "intermediate_size", &mlp, err))
        return false;

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    config_add_block(config, &attention_block, "self_attn", &attention, all);
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    config_add_block(config, &mlp_block, "mlp", &mlp, all);
    output_add(config, "norm");
    return attention_refuse_windows(json, config, false, err);
}

const struct family qwen3_family = {{"qwen3", "Qwen3ForCausalLM"}, .default_context_length = 32768, read_config};
