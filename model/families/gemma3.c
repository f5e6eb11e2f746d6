/* Gemma 3's text model. Most of its layers have a sliding window and a RoPE of their own, and each sublayer has a norm
 * on both sides. */
#include "base/text.h"
#include "model/blocks/layer_types.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "model/blocks/window.h"
#include "model/family.h"
#include "model/json_file.h"

#include <math.h>

static bool refuse_variants(const json_t *json, struct error *err)
{
    if (json_member(json, "attn_logit_softcapping"))
        return fail(err, ERROR_USER, "attn_logit_softcapping is not supported");
    if (json_member(json, "final_logit_softcapping"))
        return fail(err, ERROR_USER, "final_logit_softcapping is not supported");
    if (json_is_null(json_object_get(json, "sliding_window")))
        return fail(err, ERROR_USER, "sliding_window may not be null in Gemma 3");
    const char *key;
    const json_t *value;
    json_object_foreach (json_member(json, "rope_parameters"), key, value)
        if (!text_equal(key, "full_attention") && !text_equal(key, "sliding_attention"))
            return fail(err, ERROR_USER, "rope_parameters must be given for each type of layer, but has %s", key);
    bool bidirectional;
    return json_read_flag(json, "use_bidirectional_attention", &bidirectional, err) &&
           (!bidirectional || fail(err, ERROR_USER, "use_bidirectional_attention is not supported"));
}

/* Returns the part of rope_parameters for one type of layer. */
static json_t *rope_of_layers(const json_t *json, const char *layer_type)
{
    return json_member(json_member(json, "rope_parameters"), layer_type);
}

/* Older files have no rope_parameters. Their rope_theta and rope_scaling apply only to the layers with full
 * attention. */
static bool read_ropes(const json_t *json, int head_size, int context_length, struct rope_settings *full,
                       struct rope_settings *sliding, struct error *err)
{
    json_t *merged = json_object();
    if (!merged)
        return fail(err, ERROR_SERVER, "out of memory");
    json_object_update(merged, rope_of_layers(json, "full_attention"));
    json_object_update(merged, json_member(json, "rope_scaling"));
    struct rope_defaults global = {.parameters = merged},
                         local = {.parameters = rope_of_layers(json, "sliding_attention")};
    bool ok = json_read_positive(json, "rope_theta", 1e6, &global.base, err) &&
              json_read_positive(json, "rope_local_base_freq", 1e4, &local.base, err) &&
              rope_read(NULL, global, head_size, context_length, full, err) &&
              rope_read(NULL, local, head_size, context_length, sliding, err);
    json_decref(merged);
    return ok;
}

static bool add_attention(const json_t *json, struct model_config *config, struct error *err)
{
    struct attention_defaults defaults = {4, 256, .obeys_attention_bias = true, .without_rope = true};
    struct attention_settings attention = {.head_norms = true};
    struct rope_settings sliding_rope;
    double scalar;
    int period;
    if (!attention_read(json, config, defaults, &attention, err) ||
        !read_ropes(json, attention.head_size, config->context_length, &attention.rope, &sliding_rope, err) ||
        !json_read_positive(json, "query_pre_attn_scalar", 256, &scalar, err) ||
        !json_read_size(json, "sliding_window_pattern", 6, &period, err))
        return false;
    attention.scale = (float)(1 / sqrt(scalar));
    struct window_defaults window = {4096, config_other_layers(config, layer_types_every(config, period)),
                                     .rope = &sliding_rope};
    return window_add_attention(json, config, &attention, window, err);
}

static bool read_config(const json_t *json, struct model_config *config, struct error *err)
{
    struct mlp_settings mlp = {0};
    if (!refuse_variants(json, err) || !json_read_size(json, "intermediate_size", 9216, &mlp.size, err) ||
        !activation_read(json, "hidden_activation", ACTIVATION_GEGLU, &mlp.activation, err))
        return false;
    config->zero_centered_norms = true;
    config->embedding_scale = (float)sqrt(config->hidden_size);

    struct layer_set all = config_all_layers(config);
    config_add_block(config, &sandwich_norm_block, "", NULL, all);
    if (!add_attention(json, config, err))
        return false;
    config_add_block(config, &sandwich_norm_block, "", &(struct sandwich_norm_settings){.feedforward = true}, all);
    config_add_block(config, &mlp_block, "mlp", &mlp, all);
    output_add(config, "norm");
    return true;
}

const struct family gemma3_family = {
    .name = {"gemma3_text", "Gemma3ForCausalLM"},
    .multimodal = {"gemma3", "Gemma3ForConditionalGeneration"},
    .prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}},
    .default_context_length = 131072,
    .read = read_config,
    .defaults = "{\"num_hidden_layers\": 26, \"hidden_size\": 2304, \"vocab_size\": 262208, "
                "\"num_attention_heads\": 8, \"tie_word_embeddings\": true, \"eos_token_id\": 1}",
};
