/* Nemotron-H, which includes Nemotron 3 and 3.5. A layer is a norm and one "mixer": Mamba-2, attention without RoPE, an
 * MLP or experts. The layers for multi-token prediction are not loaded. */
#include "model/families/nemotron_h.h"

#include "model/blocks/attention.h"
#include "model/blocks/deepseek_moe.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/mamba.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/json_file.h"

enum mixer { MAMBA, ATTENTION, MLP, EXPERTS, MIXERS };

static const char letters[] = "M*-E"; /* of the mixers in hybrid_override_pattern */

static bool read_pattern(const char *pattern, int layers, struct layer_set *out, struct error *err)
{
    for (int layer = 0; layer < layers; layer++) {
        const char *letter = strchr(letters, pattern[layer]);
        if (!letter)
            return fail(err, ERROR_USER, "hybrid_override_pattern: layer %d is none of %s", layer, letters);
        layer_set_add(&out[letter - letters], layer);
    }
    return true;
}

static bool read_list(const json_t *json, const char *key, const struct model_config *config, struct layer_set *out,
                      struct error *err)
{
    struct layer_type types[MIXERS + 1] = {{"linear_attention"}, {"full_attention"}, {"mlp"}, {"moe"}};
    if (!layer_types_read(json, key, config, types, err))
        return false;
    for (enum mixer mixer = 0; mixer < MIXERS; mixer++)
        out[mixer] = types[mixer].layers;
    return true;
}

/* Sets the layers of each mixer, and the number of layers. As in transformers, num_hidden_layers is ignored. */
static bool read_layers(const json_t *json, struct model_config *config, struct layer_set *out, struct error *err)
{
    const char *key = json_member(json, "layer_types") ? "layer_types" : "layers_block_type";
    const char *pattern = json_text_member(json, "hybrid_override_pattern", NULL);
    const json_t *list = json_member(json, key);
    size_t count = list ? json_array_size(list) : pattern ? strlen(pattern) : 0;
    if (count < 1 || count > MAX_LAYERS)
        return fail(err, ERROR_USER, "%s or hybrid_override_pattern must give the types of 1 to %d layers", key,
                    MAX_LAYERS);
    config->layers = (int)count;
    return list ? read_list(json, key, config, out, err) : read_pattern(pattern, config->layers, out, err);
}

static bool add_mamba(const json_t *json, struct model_config *config, struct layer_set layers, struct error *err)
{
    struct mamba_settings mamba = {0};
    return mamba_read(json, &mamba, err) && config_add_block(config, &mamba_block, "mixer", &mamba, layers);
}

/* transformers ignores both refused keys, but the code that is published with a model obeys them. */
static bool add_attention(const json_t *json, struct model_config *config, struct layer_set layers, struct error *err)
{
    struct attention_settings attention = {0};
    if (json_member(json, "sliding_window"))
        return fail(err, ERROR_USER, "sliding_window is not supported in this family");
    if (json_is_true(json_member(json, "attention_bias")))
        return fail(err, ERROR_USER, "attention_bias is not supported in this family");
    return attention_read(json, config, (struct attention_defaults){8, 128, .without_rope = true}, &attention, err) &&
           config_add_block(config, &attention_block, "mixer", &attention, layers);
}

static bool read_mlp(const json_t *json, const char *size_key, int size, struct mlp_settings *out, struct error *err)
{
    return json_read_size(json, size_key, size, &out->size, err) &&
           json_read_flag(json, "mlp_bias", &out->has_bias, err) &&
           activation_read(json, "mlp_hidden_act", ACTIVATION_SQUARED_RELU, &out->activation, err);
}

static bool add_mlp(const json_t *json, struct model_config *config, struct layer_set layers, struct error *err)
{
    struct mlp_settings mlp = {0};
    return read_mlp(json, "intermediate_size", 21504, &mlp, err) &&
           config_add_block(config, &mlp_block, "mixer", &mlp, layers);
}

static bool add_experts(const json_t *json, struct model_config *config, struct layer_set layers, struct error *err)
{
    struct experts_settings experts = {8, 2, 7688, .sigmoid_scale = 1, .groups = 1, .top_groups = 1};
    struct mlp_settings shared = {0};
    if (!read_mlp(json, "moe_shared_expert_intermediate_size", 7688, &shared, err) ||
        !deepseek_moe_read(json, &experts, err) ||
        (json_member(json, "moe_latent_size") &&
         !json_read_bounded(json, "moe_latent_size", 0, MAX_EXPERT_SIZE, &experts.latent_size, err)))
        return false;
    experts.activation = shared.activation;
    experts.latent_has_bias = shared.has_bias && experts.latent_size > 0;
    config_add_block(config, &mlp_block, "mixer.shared_experts", &shared, layers);
    config_add_block(config, &experts_block, "mixer", &experts, layers);
    return true;
}

bool nemotron_h_read(const json_t *json, struct model_config *config, struct error *err)
{
    static bool (*const add[MIXERS])(const json_t *, struct model_config *, struct layer_set,
                                     struct error *) = {add_mamba, add_attention, add_mlp, add_experts};
    struct layer_set layers[MIXERS] = {0};
    double epsilon;
    if (!read_layers(json, config, layers, err) || !json_read_positive(json, "layer_norm_epsilon", 1e-5, &epsilon, err))
        return false;
    config->norm_epsilon = (float)epsilon;
    config->tied_embeddings = false; /* transformers ties nothing, whatever tie_word_embeddings says */

    config_add_block(config, &norm_block, "norm", NULL, config_all_layers(config));
    for (enum mixer mixer = 0; mixer < MIXERS; mixer++)
        if (layer_set_count(&layers[mixer], config->layers) > 0 && !add[mixer](json, config, layers[mixer], err))
            return false;
    output_add(config, "norm_f");
    return true;
}

const struct family nemotron_h_family = {
    .name = {"nemotron_h", "NemotronHForCausalLM"},
    .prefixes = {{"backbone.", ""}},
    .embedding = "embeddings",
    .counts_layers = true,
    .default_context_length = 4096,
    .read = nemotron_h_read,
};
