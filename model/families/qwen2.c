/* Qwen2 and Qwen2.5: Llama with biases on q, k and v. */
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/blocks/window.h"
#include "model/family.h"

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_settings attention = {.qkv_bias = true};
    struct window_defaults window;
    struct mlp_settings mlp = {0};
    if (!attention_read(json, config, (struct attention_defaults){.key_heads = 32}, &attention, err) ||
        !mlp_read(json, "intermediate_size", &mlp, err))
        return false;

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    if (!window_read_qwen(json, config, false, &window, err) ||
        !window_add_attention(json, config, &attention, window, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    config_add_block(config, &mlp_block, "mlp", &mlp, all);
    output_add(config, "norm");
    return true;
}

const struct family qwen2_family = {{"qwen2", "Qwen2ForCausalLM"}, .default_context_length = 32768, read_config};
