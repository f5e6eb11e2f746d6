/* DeepSeek-V3, V3.1 and R1: latent attention, and routed and shared experts after a few dense layers. The extra layer
 * for multi-token prediction, which follows the others in the files, is not loaded. */
#include "model/families/deepseek_v3.h"

#include "model/blocks/deepseek_moe.h"
#include "model/blocks/latent.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/json_file.h"

bool deepseek_v3_read(const json_t *json, struct model_config *config, struct error *err)
{
    struct latent_settings attention = {{128, .latent = 512, .rope = 64, .key = 128, .value = 128}, 1536, true};
    if (!latent_read(json, config, &attention, err) ||
        (json_object_get(json, "rope_interleave") &&
         !json_read_flag(json, "rope_interleave", &attention.interleaved, err)))
        return false;

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    config_add_block(config, &latent_block, "self_attn", &attention, all);
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    if (!deepseek_moe_add(json, (struct deepseek_moe_defaults){18432, .groups = 8, .top_groups = 4}, config, err))
        return false;
    output_add(config, "norm");
    return true;
}

const struct family deepseek_v3_family = {
    {"deepseek_v3", "DeepseekV3ForCausalLM"}, .default_context_length = 4096, deepseek_v3_read};
