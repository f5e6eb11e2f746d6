/* GLM-5 to 5.3: the blocks of DeepSeek-V3, with attention over the positions that an indexer selects. Only the "full"
 * layers have an indexer, and a "shared" layer uses the selection of the last full one. The extra layer for multi-token
 * prediction, which follows the others in the files, is not loaded. */
#include "base/memory.h"
#include "model/blocks/deepseek_moe.h"
#include "model/blocks/latent.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/family.h"
#include "model/json_file.h"

static bool read_integer(const json_t *json, const char *key, int fallback, int *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    json_int_t given = value ? json_integer_value(value) : fallback;
    if ((value && !json_is_integer(value)) || given < -JSON_MAX_SIZE || given > JSON_MAX_SIZE)
        return fail(err, ERROR_USER, "%s must be a whole number", key);
    *out = (int)given;
    return true;
}

/* The first layers are full, and from there on one in every few. */
static bool read_schedule(const json_t *json, int layers, struct layer_set *full, struct error *err)
{
    int interval = 0, offset = 0;
    if (!read_integer(json, "index_topk_freq", 1, &interval, err) ||
        !read_integer(json, "index_skip_topk_offset", 2, &offset, err))
        return false;
    for (int layer = 0; layer < layers; layer++)
        if (MAX(layer - offset + 1, 0) % MAX(interval, 1) == 0)
            layer_set_add(full, layer);
    return true;
}

static bool read_letters(const char *pattern, int layers, struct layer_set *full, struct error *err)
{
    if (strspn(pattern, "FS") < (size_t)layers)
        return fail(err, ERROR_USER, "index_topk_pattern must have an F or an S for each of the %d layers", layers);
    for (int layer = 0; layer < layers; layer++)
        if (pattern[layer] == 'F')
            layer_set_add(full, layer);
    return true;
}

/* The layers' types come from indexer_types, or else from index_topk_pattern, or else from a schedule. */
static bool read_full_layers(const json_t *json, const struct model_config *config, struct layer_set *full,
                             struct error *err)
{
    const char *key = json_member(json, "indexer_types") ? "indexer_types" : "index_topk_pattern";
    const json_t *given = json_member(json, key);
    if (!given)
        return read_schedule(json, config->layers, full, err);
    if (json_is_string(given) && !json_member(json, "indexer_types"))
        return read_letters(json_string_value(given), config->layers, full, err);
    struct layer_type types[] = {{"full"}, {"shared"}, {0}};
    bool ok = layer_types_read(json, key, config, types, err);
    *full = types[0].layers;
    return ok;
}

static bool add_attention(const json_t *json, struct model_config *config, struct error *err)
{
    struct latent_settings attention = {{64, .latent = 512, .rope = 64, .key = 192, .value = 256}, 2048, true};
    struct layer_set full = {0};
    if (!latent_read(json, config, &attention, err) ||
        !indexer_read_dsa(json, &attention.rope, &attention.indexer, err) ||
        !read_full_layers(json, config, &full, err))
        return false;
    if (attention.query_latent == 0)
        return fail(err, ERROR_USER, "q_lora_rank must not be null, since the indexer reads the queries' latent");
    if (!layer_set_has(&full, 0))
        return fail(err, ERROR_USER, "indexer_types: the first layer must be full, since it has no selection to share");

    attention.indexer.shares = layer_set_count(&full, config->layers) < config->layers;
    config_add_block(config, &latent_block, "self_attn", &attention, full);
    if (attention.indexer.shares) {
        attention.indexer = (struct indexer_settings){INDEXER_SHARED, attention.indexer.shape};
        config_add_block(config, &latent_block, "self_attn", &attention, config_other_layers(config, full));
    }
    return true;
}

static bool refuse_variants(const json_t *json, const struct model_config *config, struct error *err)
{
    const json_t *experts = json_member(json, "num_experts");
    if (json_is_false(json_member(json, "rope_interleave")))
        return fail(err, ERROR_USER, "rope_interleave: false is not supported");
    if (json_is_true(json_member(json, "mlp_bias")))
        return fail(err, ERROR_USER, "mlp_bias is not supported");
    if (experts && !json_equal(experts, json_member(json, "n_routed_experts")))
        return fail(err, ERROR_USER, "num_experts is not supported: give it as n_routed_experts");
    return layer_types_read(json, "layer_types", config, (struct layer_type[]){{"indexed_attention"}, {0}}, err);
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct deepseek_moe_defaults moe = {12288, .groups = 1, .top_groups = 1, .obeys_mlp_layer_types = true};
    if (!json_member(json, "rms_norm_eps"))
        config->norm_epsilon = 1e-5F;
    config_add_block(config, &norm_block, "input_layernorm", NULL, config_all_layers(config));
    if (!refuse_variants(json, config, err) || !add_attention(json, config, err))
        return false;
    config_add_block(config, &norm_block, "post_attention_layernorm", NULL, config_all_layers(config));
    if (!deepseek_moe_add(json, moe, config, err))
        return false;
    output_add(config, "norm");
    return true;
}

const struct family glm_moe_dsa_family = {
    {"glm_moe_dsa", "GlmMoeDsaForCausalLM"}, .default_context_length = 202752, read_config};
