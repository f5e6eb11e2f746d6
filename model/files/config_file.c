#include "model/files/config_file.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/family.h"
#include "model/files/quantization.h"
#include "model/json_file.h"
#include "model/shard.h"

static bool add_defaults(json_t *json, const struct family *family, struct error *err)
{
    json_t *defaults = json_loads(family->defaults ? family->defaults : "{}", 0, NULL);
    bool ok = defaults && json_object_update_missing(json, defaults) == 0;
    json_decref(defaults);
    return ok || (json_is_object(json) ? fail(err, ERROR_SERVER, "out of memory")
                                       : fail(err, ERROR_USER, "text_config must be an object"));
}

/* transformers has these settings in every family. */
static bool refuse_variants(const json_t *json, struct error *err)
{
    if (json_is_false(json_member(json, "is_causal")))
        return fail(err, ERROR_USER, "is_causal: false is not supported");
    return json_object_size(json_member(json, "per_layer_config")) == 0 ||
           fail(err, ERROR_USER, "per_layer_config is not supported");
}

static bool read_dimensions(const json_t *json, const struct family *family, struct model_config *config,
                            struct error *err)
{
    double epsilon;
    if ((!family->counts_layers &&
         !json_read_bounded(json, "num_hidden_layers", 0, MAX_LAYERS, &config->layers, err)) ||
        !json_read_size(json, "hidden_size", 0, &config->hidden_size, err) ||
        !json_read_size(json, "vocab_size", 0, &config->vocab_size, err) ||
        !json_read_size(json, "max_position_embeddings", family->default_context_length, &config->context_length,
                        err) ||
        !json_read_positive(json, "rms_norm_eps", 1e-6, &epsilon, err))
        return false;
    config->norm_epsilon = (float)epsilon;
    return true;
}

static bool read_blocks(const json_t *json, const struct family *family, struct model_config *config, struct error *err)
{
    if (!family->read(json, config, err))
        return false;
    if (config->block_count > MAX_BLOCKS)
        return fail(err, ERROR_USER, "the layers may have %d different blocks at most", MAX_BLOCKS);
    int scaled_length = config_rope_context(config); /* YaRN is often switched on without a longer context */
    config->context_length = MAX(config->context_length, scaled_length);
    return true;
}

/* Reads the dtype and whether embeddings are tied. A multimodal checkpoint has these settings beside its text_config,
 * within it, or in both places. */
static bool read_weight_format(const json_t *json, const json_t *text, struct model_config *config, struct error *err)
{
    const char *dtype = json_text_member(text, "dtype", "torch_dtype"), *tied = "tie_word_embeddings";
    dtype = dtype ? dtype : json_text_member(json, "dtype", "torch_dtype");
    config->dtype = text_equal(dtype, "float32") ? DTYPE_F32 : text_equal(dtype, "float16") ? DTYPE_F16 : DTYPE_BF16;
    return json_read_flag(json_member(json, tied) ? json : text, tied, &config->tied_embeddings, err);
}

static bool add_end_token(const json_t *token, struct model_config *config, struct error *err)
{
    if (!json_is_integer(token))
        return fail(err, ERROR_USER, "eos_token_id must be a token id or a list of them");
    json_int_t id = json_integer_value(token);
    bool needless = id < 0 || id >= config->vocab_size; /* such a token can never be sampled */
    for (int i = 0; i < config->end_token_count; i++)
        needless = needless || config->end_tokens[i] == id;
    if (needless)
        return true;
    if (config->end_token_count == MAX_END_TOKENS)
        return fail(err, ERROR_USER, "eos_token_id lists more than %d tokens", MAX_END_TOKENS);
    config->end_tokens[config->end_token_count++] = (int32_t)id;
    return true;
}

static bool add_end_tokens(const json_t *json, struct model_config *config, struct error *err)
{
    const json_t *tokens = json_member(json, "eos_token_id"), *token;
    size_t index;
    json_array_foreach (tokens, index, token)
        if (!add_end_token(token, config, err))
            return false;
    return !tokens || json_is_array(tokens) || add_end_token(tokens, config, err);
}

static bool read_generation_config(const char *directory, struct model_config *config, struct error *err)
{
    json_t *json = json_file_read(directory, "generation_config.json", err);
    if (!json)
        return err->kind == ERROR_NOT_FOUND;
    bool ok = add_end_tokens(json, config, err) || fail_within(err, "%s/generation_config.json", directory);
    json_decref(json);
    return ok;
}

bool config_file_read(const char *directory, struct model_config *out, struct error *err)
{
    memset(out, 0, sizeof *out);
    json_t *json = json_file_read(directory, "config.json", err);
    if (!json)
        return false;
    const struct family *family = family_find(json, out, err) ? family_of(out) : NULL;
    json_t *text = json_member(json, json_member(json, "text_config") ? "text_config" : "llm_config");
    text = family && family->multimodal.model_type && text ? text : json;
    bool ok = family && add_defaults(text, family, err) && refuse_variants(json, err) && refuse_variants(text, err) &&
              read_dimensions(text, family, out, err) && read_weight_format(json, text, out, err) &&
              read_blocks(text, family, out, err) && quantization_read(json, text, out, err) &&
              add_end_tokens(text, out, err) && add_end_tokens(json, out, err);
    if (ok && (text != json || json_member(json, "vision_config")))
        text_format(out->vision.refusal, sizeof out->vision.refusal,
                    "only the text model of %s is implemented, and images need a model of Qwen3.5's architecture",
                    family_label(out));
    json_decref(json);
    if (!ok)
        return fail_within(err, "%s/config.json", directory);
    return quantization_refuse_modelopt(directory, err) && read_generation_config(directory, out, err);
}
