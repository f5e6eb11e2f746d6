#include "model/lora/peft.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/json_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "base_model.model."

/* Appends a projection's name within its layer. */
static void append_module(const struct model_config *model, const struct tensor_cursor *at, char *text, size_t size)
{
    const char *name = at->spec->name;
    text_append(text, size, "%s%s%s", model->blocks[at->block].adapter_module, name[0] ? "." : "", name);
}

bool peft_next_factor(const struct model_config *model, const struct lora_config *lora, struct peft_factor *factor)
{
    struct shard whole = config_unsharded(model);
    struct tensor_cursor cursor = {factor->layer, factor->block, factor->index}, *at = &cursor;
    bool has_begun = factor->rows > 0;
    factor->is_b = has_begun && !factor->is_b;
    at->spec = has_begun ? &whole.blocks[at->block].tensors[at->index] : NULL;
    if (!factor->is_b && !lora_next_projection(model, &whole, lora, at))
        return false;
    factor->layer = at->layer;
    factor->block = at->block;
    factor->index = at->index;
    struct factor_shape shape = lora_shape(at->spec, factor->is_b);
    factor->copies = at->spec->experts > 0 ? (int)shape.copies : 0;
    factor->rows = factor->is_b ? (int)shape.width : lora->rank;
    factor->columns = factor->is_b ? lora->rank : (int)shape.width;
    text_copy(factor->name, sizeof factor->name, PREFIX);
    if (at->layer < model->layers)
        text_append(factor->name, sizeof factor->name, "model.layers.%d.", at->layer);
    append_module(model, at, factor->name, sizeof factor->name);
    text_append(factor->name, sizeof factor->name, ".lora_%c.weight", "AB"[factor->is_b]);
    return true;
}

/* Appends the last part of a projection's name, unless the list has it. */
static bool add_target_module(json_t *modules, const struct model_config *model, const struct tensor_cursor *at)
{
    char module[128] = ".";
    append_module(model, at, module, sizeof module);
    const char *name = strrchr(module, '.') + 1;
    for (size_t i = 0; i < json_array_size(modules); i++)
        if (text_equal(json_string_value(json_array_get(modules, i)), name))
            return true;
    return json_array_append_new(modules, json_string(name)) == 0;
}

char *peft_config_text(const struct model_config *model, const struct lora_config *lora, const char *base_model,
                       struct error *err)
{
    struct shard whole = config_unsharded(model);
    json_t *modules = json_array();
    bool ok = true;
    for (int block = 0; block < model->block_count; block++) {
        for (int i = 0; config_count(model, block) > 0 && i < whole.blocks[block].tensor_count; i++) {
            struct tensor_cursor at = {.block = block, .spec = &whole.blocks[block].tensors[i]};
            ok = ok && (!lora_trains(lora, at.spec) || add_target_module(modules, model, &at));
        }
    }
    json_t *config = json_pack("{ss ss ss si si sf ss so}", "peft_type", "LORA", "task_type", "CAUSAL_LM",
                               "base_model_name_or_path", base_model, "r", lora->rank, "lora_alpha", LORA_ALPHA,
                               "lora_dropout", 0.0, "bias", "none", "target_modules", modules);
    char *text = ok && config ? json_dumps(config, JSON_INDENT(2)) : NULL;
    json_decref(config);
    if (!text)
        error_set(err, ERROR_SERVER, "out of memory");
    return text;
}

bool peft_header(const struct model_config *model, const struct lora_config *lora, struct buffer *out,
                 struct error *err)
{
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    bool ok = true;
    json_int_t offset = 0;
    for (struct peft_factor factor = {0}; ok && peft_next_factor(model, lora, &factor);) {
        json_int_t end = offset + (json_int_t)(peft_factor_floats(&factor) * sizeof(float));
        json_t *shape = factor.copies ? json_pack("[iii]", factor.copies, factor.rows, factor.columns)
                                      : json_pack("[ii]", factor.rows, factor.columns);
        ok = json_object_set_new(
                 header, factor.name,
                 json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", offset, end)) == 0;
        offset = end;
    }
    char *text = ok ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    if (!text)
        return fail(err, ERROR_SERVER, "out of memory");
    uint64_t size = ROUND_UP(strlen(text), 8);
    ok = buffer_append(out, &size, sizeof size, err) && buffer_append(out, text, strlen(text), err) &&
         buffer_append(out, "       ", size - strlen(text), err);
    free(text);
    return ok;
}

/* Maps the index of an element in PEFT's layout of a factor to its index in the adapter's layout. */
static size_t parameter_index(const struct peft_factor *factor, size_t index)
{
    size_t rows = (size_t)factor->rows, columns = (size_t)factor->columns, within = index % (rows * columns);
    return factor->is_b ? index - within + within % columns * rows + within / columns : index;
}

void peft_export_factor(const struct peft_factor *factor, const float *parameters, void *out)
{
    for (size_t i = 0; i < peft_factor_floats(factor); i++)
        memcpy((char *)out + i * sizeof *parameters, &parameters[parameter_index(factor, i)], sizeof *parameters);
}

bool peft_read_config(const char *directory, const struct lora_config *lora, float *scale, struct error *err)
{
    static const char *const unsupported[] = {"use_rslora",       "use_dora",      "fan_in_fan_out",
                                              "rank_pattern",     "alpha_pattern", "alora_invocation_tokens",
                                              "layer_replication"};
    json_t *config = json_file_read(directory, PEFT_CONFIG, err);
    bool ok = config && (json_number_value(json_member(config, "r")) == lora->rank ||
                         fail(err, ERROR_USER, PEFT_CONFIG ": r is not %d, as lora_config says", lora->rank));
    *scale = (float)(json_number_value(json_member(config, "lora_alpha")) / LORA_ALPHA);
    ok = ok && (*scale > 0 || fail(err, ERROR_USER, PEFT_CONFIG ": lora_alpha must be a positive number"));
    for (size_t i = 0; ok && i < COUNT_OF(unsupported); i++) {
        const json_t *value = json_member(config, unsupported[i]);
        ok = (!json_is_true(value) && json_object_size(value) + json_array_size(value) == 0) ||
             fail(err, ERROR_USER, PEFT_CONFIG ": %s is not supported", unsupported[i]);
    }
    json_decref(config);
    return ok;
}

bool peft_import_factor(const struct safetensors *file, const struct peft_factor *factor, float scale,
                        float *parameters, struct error *err)
{
    static const char *const hosted_heads[] = {"unembed_tokens", "lm_head"}; /* hosted Tinker's names, by family */
    char hosted[sizeof factor->name];
    const char *name = factor->name;
    for (size_t i = 0; i < COUNT_OF(hosted_heads) && text_starts_with(name, PREFIX "lm_head"); i++) {
        text_format(hosted, sizeof hosted, PREFIX "model.%s.lora_%c.weight", hosted_heads[i], "AB"[factor->is_b]);
        name = safetensors_has(file, hosted) ? hosted : name;
    }
    struct matrix tensor;
    if (!safetensors_has(file, name))
        return fail(err, ERROR_USER, PEFT_WEIGHTS ": the tensor %s is missing", name);
    if (!safetensors_find(file, name, MAX(factor->copies, 1) * factor->rows, factor->columns, &tensor, err))
        return fail(err, ERROR_USER, PEFT_WEIGHTS ": %s is not %d x %d floats, as this base model and rank need", name,
                    MAX(factor->copies, 1) * factor->rows, factor->columns);
    for (size_t i = 0; i < peft_factor_floats(factor); i++) {
        float value = parameters[parameter_index(factor, i)] =
            dtype_read(tensor.dtype, tensor.data, i) * (factor->is_b ? scale : 1);
        if (!isfinite(value))
            return fail(err, ERROR_USER, PEFT_WEIGHTS ": %s is not finite", name);
    }
    return true;
}
