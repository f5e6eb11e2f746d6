/* Qwen4 with routed experts and a shared expert in place of the MLP, and with n-gram embeddings in some layers. */
#include "model/blocks/experts.h"
#include "model/blocks/mlp.h"
#include "model/blocks/ngram_embedding.h"
#include "model/families/qwen4.h"
#include "model/json_file.h"

static bool add_experts(const json_t *json, struct model_config *config, struct error *err)
{
    struct mlp_settings shared = {0};
    struct experts_settings experts = {0};
    if (!experts_read(json, &experts, err) || !mlp_read(json, "shared_expert_intermediate_size", &shared, err) ||
        !json_read_bounded(json, "num_experts_per_tok", 10, experts.experts, &experts.experts_per_token, err))
        return false;
    experts.normalizes = experts.normalizes || !json_member(json, "norm_topk_prob");
    config_add_block(config, &shared_expert_block, "mlp", &shared, config_all_layers(config));
    config_add_block(config, &experts_block, "mlp", &experts, config_all_layers(config));
    return true;
}

bool qwen4_moe_read(const json_t *json, struct model_config *config, struct error *err)
{
    return ngram_embedding_add(json, config, err) && qwen4_add_blocks(json, 4, add_experts, config, err);
}

const struct family qwen4_moe_family = {
    .name = {"qwen4_moe_text", "Qwen4MoeForCausalLM"},
    .multimodal = {"qwen4_moe", "Qwen4MoeForConditionalGeneration"},
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = qwen4_moe_read,
};
