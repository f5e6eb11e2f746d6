#include "model/blocks/deepseek_moe.h"

#include "base/text.h"
#include "model/blocks/mlp.h"
#include "model/json_file.h"

#define MAX_SHARED_EXPERTS 64

/* Reads a whole number that may be zero. */
static bool read_count(const json_t *json, const char *key, int fallback, int maximum, int *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    *out = 0;
    return (json_is_number(value) && json_number_value(value) == 0) ||
           json_read_bounded(json, key, fallback, maximum, out, err);
}

static bool require_text(const json_t *json, const char *key, const char *built, struct error *err)
{
    const char *given = json_text_member(json, key, NULL);
    return !json_member(json, key) || (given && text_equal(given, built)) ||
           fail(err, ERROR_USER, "%s %s is not supported, only %s", key, given ? given : "of this type", built);
}

/* transformers ignores these keys, but the code that is published with a model obeys them. */
static bool refuse_variants(const json_t *json, struct error *err)
{
    const json_t *frequency = json_member(json, "moe_layer_freq");
    return require_text(json, "scoring_func", "sigmoid", err) && require_text(json, "topk_method", "noaux_tc", err) &&
           (!frequency || json_number_value(frequency) == 1 ||
            fail(err, ERROR_USER, "a moe_layer_freq other than 1 is not supported"));
}

static bool read_groups(const json_t *json, struct experts_settings *s, struct error *err)
{
    if (!json_read_bounded(json, "n_group", s->groups, MAX_EXPERT_GROUPS, &s->groups, err) ||
        !json_read_bounded(json, "topk_group", s->top_groups, s->groups, &s->top_groups, err))
        return false;
    if (s->top_groups == s->groups) {
        s->groups = s->top_groups = 0;
        return true;
    }
    int size = s->experts / s->groups;
    if (s->experts % s->groups != 0 || size < 2)
        return fail(err, ERROR_USER, "n_group must divide n_routed_experts into groups of two or more");
    return s->experts_per_token <= s->top_groups * size ||
           fail(err, ERROR_USER, "topk_group groups have fewer experts than num_experts_per_tok");
}

bool deepseek_moe_read(const json_t *json, struct experts_settings *out, struct error *err)
{
    const char *count = json_member(json, "num_local_experts") ? "num_local_experts" : "n_routed_experts";
    double scale;
    out->normalizes = true; /* if the key is absent; transformers takes null for false */
    if (!refuse_variants(json, err) || !json_read_bounded(json, count, out->experts, MAX_EXPERTS, &out->experts, err) ||
        !json_read_bounded(json, "num_experts_per_tok", out->experts_per_token, out->experts, &out->experts_per_token,
                           err) ||
        !json_read_bounded(json, "moe_intermediate_size", out->size, MAX_EXPERT_SIZE, &out->size, err) ||
        (json_object_get(json, "norm_topk_prob") && !json_read_flag(json, "norm_topk_prob", &out->normalizes, err)) ||
        !json_read_positive(json, "routed_scaling_factor", out->sigmoid_scale, &scale, err))
        return false;
    out->sigmoid_scale = (float)scale;
    return (out->sigmoid_scale > 0 || fail(err, ERROR_USER, "routed_scaling_factor is too small")) &&
           read_groups(json, out, err);
}

static bool read_sparse_layers(const json_t *json, bool obeys_list, int layers, struct layer_set *out,
                               struct error *err)
{
    const json_t *list = obeys_list ? json_member(json, "mlp_layer_types") : NULL;
    int dense_layers = 0;
    if (!list && !read_count(json, "first_k_dense_replace", 3, JSON_MAX_SIZE, &dense_layers, err))
        return false;
    for (int layer = dense_layers; layer < layers; layer++) {
        const char *type = list ? json_string_value(json_array_get(list, (size_t)layer)) : "sparse";
        if (!type || (!text_equal(type, "sparse") && !text_equal(type, "dense")))
            return fail(err, ERROR_USER, "mlp_layer_types must say \"dense\" or \"sparse\" for each layer");
        if (text_equal(type, "sparse"))
            layer_set_add(out, layer);
    }
    return true;
}

bool deepseek_moe_add(const json_t *json, struct deepseek_moe_defaults defaults, struct model_config *config,
                      struct error *err)
{
    struct experts_settings experts = {256, 8, 2048, .sigmoid_scale = 2.5F, defaults.groups, defaults.top_groups};
    struct mlp_settings dense = {0};
    struct layer_set sparse = {0};
    int shared_experts;
    if (!read_sparse_layers(json, defaults.obeys_mlp_layer_types, config->layers, &sparse, err) ||
        !json_read_size(json, "intermediate_size", defaults.mlp_size, &dense.size, err) ||
        !activation_read(json, "hidden_act", ACTIVATION_SWIGLU, &dense.activation, err) ||
        !read_count(json, "n_shared_experts", 1, MAX_SHARED_EXPERTS, &shared_experts, err) ||
        !deepseek_moe_read(json, &experts, err))
        return false;
    experts.activation = dense.activation;
    struct mlp_settings shared = {shared_experts * experts.size, .activation = dense.activation};

    int sparse_layers = layer_set_count(&sparse, config->layers);
    if (sparse_layers < config->layers)
        config_add_block(config, &mlp_block, "mlp", &dense, config_other_layers(config, sparse));
    if (sparse_layers > 0 && shared_experts > 0)
        config_add_block(config, &mlp_block, "mlp.shared_experts", &shared, sparse);
    if (sparse_layers > 0)
        config_add_block(config, &experts_block, "mlp", &experts, sparse);
    return true;
}
