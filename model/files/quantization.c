#include "model/files/quantization.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/files/name_pattern.h"
#include "model/files/tensor_names.h"
#include "model/json_file.h"

#include <strings.h>

#define SUPPORTED "use a release in bf16, fp16, fp32, FP8 with block scales, MXFP4, or INT4 by compressed-tensors"

_Static_assert(MAX_BLOCK_TENSORS <= 64, "a block's quantized tensors are a mask of 64 bits");

/* Which modules a quantization_config covers. */
struct coverage {
    const json_t *targets;  /* NULL for all projections */
    const json_t *excluded; /* or NULL */
    bool only_experts, skips_output;
};

static bool refuse(const char *key, const json_t *value, struct error *err)
{
    char text[80] = "";
    if (json_dumpb(value ? value : json_null(), text, sizeof text - 1, JSON_ENCODE_ANY) >= sizeof text)
        text_copy(text, sizeof text, "such as this");
    return fail(err, ERROR_USER, "%s %s is not supported: " SUPPORTED, key, text);
}

/* A setting that is absent, or else must have one of up to three values. They are JSON, with a NULL for none. */
struct requirement {
    const char *key, *allowed[3];
};

/* The libraries that write these settings ignore their case. */
static bool is_allowed(const struct requirement *requirement, const json_t *value)
{
    char text[32] = "";
    if (json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY) >= sizeof text)
        return false;
    for (size_t i = 0; i < COUNT_OF(requirement->allowed) && requirement->allowed[i]; i++)
        if (strcasecmp(text, requirement->allowed[i]) == 0)
            return true;
    return false;
}

static bool check_requirements(const json_t *json, const struct requirement *table, struct error *err)
{
    for (const struct requirement *row = table; row->key; row++) {
        const json_t *value = json_member(json, row->key);
        if (value && !is_allowed(row, value))
            return refuse(row->key, value, err);
    }
    return true;
}

static bool is_block_size(const json_t *size, int multiple)
{
    json_int_t value = json_integer_value(size);
    return value > 0 && value <= JSON_MAX_SIZE && value % multiple == 0;
}

static const json_t *modules_not_converted(const json_t *json)
{
    const json_t *modules = json_member(json, "modules_to_not_convert");
    return modules ? modules : json_member(json, "ignored_layers");
}

/* "Dynamic" means that the files hold no scales for activations, which are never quantized here. */
static bool read_fp8(const json_t *json, struct quantization_config *out, struct coverage *coverage, struct error *err)
{
    static const struct requirement requirements[] = {
        {"activation_scheme", {"\"dynamic\""}},
        {"fmt", {"\"e4m3\""}},
        {"scale_fmt", {"\"float\"", "\"ue8m0\""}},
        {"expert_dtype", {"\"fp8\""}},
        {0},
    };
    const json_t *block = json_member(json, "weight_block_size");
    if (!block)
        return fail(err, ERROR_USER, "FP8 without a weight_block_size (per tensor) is not supported: " SUPPORTED);
    if (json_array_size(block) != 2 || !is_block_size(json_array_get(block, 0), 1) ||
        !is_block_size(json_array_get(block, 1), GROUP_MULTIPLE))
        return refuse("weight_block_size", block, err);
    out->block_rows = (int)json_integer_value(json_array_get(block, 0));
    out->block_columns = (int)json_integer_value(json_array_get(block, 1));
    out->scale_type = text_equal(json_text_member(json, "scale_fmt", NULL), "ue8m0") ? SCALE_E8M0 : out->scale_type;
    *coverage = (struct coverage){.excluded = modules_not_converted(json), .skips_output = true};
    return check_requirements(json, requirements, err);
}

static bool read_mxfp4(const json_t *json, struct quantization_config *out, struct coverage *coverage,
                       struct error *err)
{
    (void)out, (void)err;
    const json_t *excluded = modules_not_converted(json);
    *coverage = (struct coverage){.excluded = excluded, .only_experts = !excluded, .skips_output = true};
    return true;
}

/* Ordering by "weight" leaves the columns in their places, whereas ordering by "group" stores an index for each. */
static bool read_int4(const json_t *json, struct quantization_config *out, struct coverage *coverage, struct error *err)
{
    static const struct requirement of_model[] = {
        {"format", {"\"pack-quantized\""}}, {"kv_cache_scheme"}, {"transform_config", {"{}"}}, {0}};
    static const struct requirement of_sparsity[] = {{"format", {"\"dense\""}}, {0}}; /* zeros are stored as usual */
    static const struct requirement of_group[] = {
        {"format", {"\"pack-quantized\""}}, {"input_activations"}, {"output_activations"}, {0}};
    static const struct requirement of_weights[] = {{"type", {"\"int\""}},
                                                    {"num_bits", {"4"}},
                                                    {"strategy", {"\"group\""}},
                                                    {"symmetric", {"true"}},
                                                    {"dynamic", {"false"}},
                                                    {"actorder", {"\"weight\"", "\"static\"", "false"}},
                                                    {0}};
    json_t *groups = json_member(json, "config_groups");
    const json_t *group = json_object_iter_value(json_object_iter(groups)), *weights = json_member(group, "weights");
    const json_t *size = json_member(weights, "group_size");
    if (!check_requirements(json, of_model, err) || !check_requirements(group, of_group, err) ||
        !check_requirements(weights, of_weights, err))
        return false;
    if (!check_requirements(json_member(json, "sparsity_config"), of_sparsity, err))
        return fail_within(err, "sparsity_config");
    if (json_object_size(groups) != 1)
        return fail(err, ERROR_USER, "config_groups must have exactly one group: " SUPPORTED);
    if (!json_member(weights, "num_bits")) /* its default is 8 */
        return refuse("num_bits", NULL, err);
    if (!is_block_size(size, GROUP_MULTIPLE))
        return refuse("group_size", size, err);
    out->block_columns = (int)json_integer_value(size);
    *coverage = (struct coverage){json_member(group, "targets"), json_member(json, "ignore")};
    return true;
}

static const struct {
    const char *name;
    enum format format;
    bool (*read)(const json_t *json, struct quantization_config *out, struct coverage *coverage, struct error *err);
} methods[] = {
    {"fp8", FORMAT_FP8, read_fp8},
    {"mxfp4", FORMAT_MXFP4, read_mxfp4},
    {"compressed-tensors", FORMAT_INT4, read_int4},
};

/* compressed-tensors marks a pattern with "re:", and names all projections by their class. In transformers, each entry
 * is a pattern for a module or one of its parents, or else the end of a module's name. */
static bool is_listed(const json_t *list, const char *module)
{
    const json_t *entry;
    size_t index;
    json_array_foreach (list, index, entry) {
        const char *text = json_string_value(entry);
        if (text && (text_starts_with(text, "re:") ? name_pattern_matches(text + strlen("re:"), module, false)
                                                   : text_equal(text, "Linear") || text_ends_with(module, text) ||
                                                         name_pattern_matches(text, module, true)))
            return true;
    }
    return false;
}

/* Returns whether the list has the tensor's module under any of the family's prefixes. */
static bool lists_tensor(const json_t *list, const struct model_config *config, const struct tensor_cursor *at)
{
    const struct family *family = family_of(config);
    for (size_t i = 0; i <= COUNT_OF(family->prefixes); i++) {
        struct family_prefixes prefixes = i == 0 ? USUAL_PREFIXES : family->prefixes[i - 1];
        if (!prefixes.model)
            break;
        const struct tensor_spec *spec = at->spec;
        struct tensor_name module = spec->expert_name
                                        ? tensor_name_of_expert(config, prefixes, at, 0, "")
                                        : tensor_name_within(config, prefixes, at->layer, at->block,
                                                             spec->stack.name ? spec->stack.name : spec->name, "");
        if (is_listed(list, module.text))
            return true;
    }
    return false;
}

static bool is_covered(const struct coverage *coverage, const struct model_config *config,
                       const struct tensor_cursor *at)
{
    bool is_output = at->block == config->block_count - 1;
    if (!tensor_spec_keeps_format(at->spec) || (coverage->only_experts && at->spec->experts == 0) ||
        (is_output && (coverage->skips_output || config->tied_embeddings)))
        return false;
    return (!coverage->targets || lists_tensor(coverage->targets, config, at)) &&
           !lists_tensor(coverage->excluded, config, at);
}

/* A layer counts for a block only if all that any layer quantizes of the block is quantized in it. So a list without a
 * pattern makes the estimate of memory too high, and never too low. */
static void mark_covered(const struct coverage *coverage, struct model_config *config)
{
    struct shard whole = config_unsharded(config);
    for (int block = 0; block < config->block_count; block++) {
        uint64_t masks[MAX_LAYERS + 1] = {0}, all = 0;
        for (int layer = 0; layer <= config->layers; layer++) {
            for (struct tensor_cursor at = {layer, block};
                 shard_next_tensor(config, &whole, &at) && at.layer == layer && at.block == block;)
                masks[layer] |= (uint64_t)is_covered(coverage, config, &at) << at.index;
            all |= masks[layer];
        }
        config->quantization.tensors[block] = all;
        for (int layer = 0; layer <= config->layers; layer++)
            if (all && masks[layer] == all)
                layer_set_add(&config->quantization.layers[block], layer);
    }
}

/* Early releases of compressed-tensors wrote a compression_config, also for models that are only pruned. */
static const json_t *find_settings(const json_t *json)
{
    const json_t *usual = json_member(json, "quantization_config"), *early = json_member(json, "compression_config");
    return usual || !json_member(early, "config_groups") ? usual : early;
}

bool quantization_read(const json_t *whole, const json_t *text, struct model_config *config, struct error *err)
{
    if (json_member(json_member(whole, "quantization"), "bits"))
        return fail(err, ERROR_USER, "quantized weights (MLX) are not supported: " SUPPORTED);
    const json_t *json = find_settings(find_settings(whole) ? whole : text);
    const char *method = json_text_member(json, "quant_method", NULL);
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (!text_equal(method, methods[i].name))
            continue;
        struct format_traits usual = format_traits(methods[i].format);
        struct quantization_config *out = &config->quantization;
        struct coverage coverage;
        *out =
            (struct quantization_config){methods[i].format, usual.scale_type, usual.block_outputs, usual.block_inputs};
        if (!methods[i].read(json, out, &coverage, err))
            return fail_within(err, "quantization_config (%s)", method);
        mark_covered(&coverage, config);
        return true;
    }
    return !json || fail(err, ERROR_USER, "quantized weights (%s) are not supported: " SUPPORTED,
                         method ? method : "unnamed method");
}

bool quantization_refuse_modelopt(const char *directory, struct error *err)
{
    json_t *json = json_file_read(directory, MODELOPT_CONFIG, err);
    if (!json)
        return err->kind == ERROR_NOT_FOUND;
    const json_t *nested = json_member(json, "quantization");
    const char *algorithm = json_text_member(nested ? nested : json, "quant_algo", NULL);
    bool ok =
        !algorithm ||
        fail(err, ERROR_USER, "%s/" MODELOPT_CONFIG ": quantized weights (ModelOpt %s) are not supported: " SUPPORTED,
             directory, algorithm);
    json_decref(json);
    return ok;
}
