/* Mistral: Llama with a sliding window in every layer, unless sliding_window is null or layer_types says otherwise. */
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/blocks/window.h"
#include "model/family.h"

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_settings attention = {0};
    struct mlp_settings mlp = {0};
    if (!attention_read(json, config, (struct attention_defaults){.key_heads = 8}, &attention, err) ||
        !mlp_read(json, "intermediate_size", &mlp, err))
        return false;

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    if (!window_add_attention(json, config, &attention, (struct window_defaults){4096, all}, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    config_add_block(config, &mlp_block, "mlp", &mlp, all);
    output_add(config, "norm");
    return true;
}

const struct family mistral_family = {{"mistral", "MistralForCausalLM"}, .default_context_length = 131072, read_config};
