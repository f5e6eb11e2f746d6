/* Qwen3.5 with routed experts and a shared expert in place of the MLP. */
#include "model/blocks/experts.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/families/qwen3_5.h"

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct mlp_settings shared = {0};
    struct experts_settings experts = {0};
    if (!qwen3_5_add_token_mixers(json, 2, config, err) || !experts_read(json, &experts, err) ||
        !mlp_read(json, "shared_expert_intermediate_size", &shared, err))
        return false;
    experts.normalizes = true; /* transformers does not read norm_topk_prob for this family */

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    config_add_block(config, &shared_expert_block, "mlp", &shared, all);
    config_add_block(config, &experts_block, "mlp", &experts, all);
    output_add(config, "norm");
    return true;
}

const struct family qwen3_5_moe_family = {
    .name = {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"},
    .multimodal = {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"},
    .has_vision = true,
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = read_config,
};
