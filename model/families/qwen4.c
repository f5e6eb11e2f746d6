/* Qwen4 has the blocks of Qwen3.5, but several gated residual streams in place of one with norms, and an indexer that
 * chooses what each token attends to. */
#include "model/families/qwen4.h"

#include "model/blocks/gated_residual.h"
#include "model/blocks/mlp.h"
#include "model/blocks/output.h"
#include "model/families/qwen3_5.h"
#include "model/json_file.h"

bool qwen4_add_blocks(const json_t *json, int default_index_heads, qwen4_feed_forward *add_feed_forward,
                      struct model_config *config, struct error *err)
{
    struct gated_residual_settings join = {0};
    struct token_mixers mixers;
    struct attention_settings *attention = &mixers.attention;
    if (!qwen3_5_read_token_mixers(json, 2, 1, "indexed_attention", config, &mixers, err) ||
        !delta_read_output_gate(json, &mixers.delta, err) ||
        !indexer_read_qsa(json, &attention->rope, &attention->indexer, err) ||
        !gated_residual_read(json, config, &join, err))
        return false;
    if (!json_member(json, "indexer_n_heads"))
        attention->indexer.shape.heads = default_index_heads;

    config_add_block(config, &gated_residual_block, "attn_hyper_connection", &join, config_all_layers(config));
    token_mixers_add(config, &mixers);
    config_add_block(config, &gated_residual_block, "mlp_hyper_connection", &join, config_all_layers(config));
    if (!add_feed_forward(json, config, err))
        return false;
    join.read_only = true;
    config_add_block(config, &gated_residual_block, "hyper_connection_mixer", &join, config_output_layer(config));
    config_add_block(config, &output_block, "lm_head", NULL, config_output_layer(config));
    return true;
}

static bool add_mlp(const json_t *json, struct model_config *config, struct error *err)
{
    struct mlp_settings mlp = {0};
    if (!mlp_read(json, "intermediate_size", &mlp, err))
        return false;
    config_add_block(config, &mlp_block, "mlp", &mlp, config_all_layers(config));
    return true;
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    return qwen4_add_blocks(json, 16, add_mlp, config, err);
}

const struct family qwen4_family = {
    .name = {"qwen4_text", "Qwen4ForCausalLM"},
    .multimodal = {"qwen4", "Qwen4ForConditionalGeneration"},
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = read_config,
};
