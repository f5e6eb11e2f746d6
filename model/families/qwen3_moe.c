/* Qwen3 with routed experts in place of the MLP, in all layers or in some. */
#include "model/blocks/experts.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/blocks/window.h"
#include "model/family.h"
#include "model/json_file.h"

static bool read_sparse_layers(const json_t *json, int layers, struct layer_set *out, struct error *err)
{
    int step;
    if (!json_read_size(json, "decoder_sparse_step", 1, &step, err))
        return false;
    for (int layer = 0; layer < layers; layer++) {
        bool sparse = (layer + 1) % step == 0;
        const json_t *dense;
        size_t index;
        json_array_foreach (json_member(json, "mlp_only_layers"), index, dense)
            sparse = sparse && json_number_value(dense) != layer;
        if (sparse)
            layer_set_add(out, layer);
    }
    return true;
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_defaults defaults = {.key_heads = 4, .obeys_attention_bias = true};
    struct attention_settings attention = {.head_norms = true};
    struct experts_settings experts = {0};
    struct window_defaults window;
    struct mlp_settings mlp = {0};
    struct layer_set all = config_all_layers(config), sparse = {0};
    if (!attention_read(json, config, defaults, &attention, err) || !experts_read(json, &experts, err) ||
        !read_sparse_layers(json, config->layers, &sparse, err))
        return false;
    bool has_dense = layer_set_count(&sparse, config->layers) < config->layers;
    if (has_dense && !mlp_read(json, "intermediate_size", &mlp, err))
        return false;

    config_add_block(config, &norm_block, "input_layernorm", NULL, all);
    if (!window_read_qwen(json, config, true, &window, err) ||
        !window_add_attention(json, config, &attention, window, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, all);
    if (has_dense)
        config_add_block(config, &mlp_block, "mlp", &mlp, config_other_layers(config, sparse));
    config_add_block(config, &experts_block, "mlp", &experts, sparse);
    output_add(config, "norm");
    return true;
}

const struct family qwen3_moe_family = {
    {"qwen3_moe", "Qwen3MoeForCausalLM"}, .default_context_length = 32768, read_config};
