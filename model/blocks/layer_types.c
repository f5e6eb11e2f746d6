#include "model/blocks/layer_types.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"

/* transformers has renamed these types of layer, and still reads the older names in every family. */
static const char *current_name(const char *name)
{
    static const char *const renamed[][2] = {
        {"mamba", "linear_attention"},
        {"attention", "full_attention"},
        {"deepseek_sparse_attention", "indexed_attention"},
        {"qwen_sparse_attention", "indexed_attention"},
    };
    for (size_t i = 0; i < COUNT_OF(renamed); i++)
        if (text_equal(name, renamed[i][0]))
            return renamed[i][1];
    return name;
}

bool layer_types_read(const json_t *json, const char *key, const struct model_config *config, struct layer_type *types,
                      struct error *err)
{
    const json_t *list = json_member(json, key);
    for (struct layer_type *type = types; list && type->name; type++)
        type->layers = (struct layer_set){0};
    for (int layer = 0; list && layer < config->layers; layer++) {
        const char *name = json_string_value(json_array_get(list, (size_t)layer));
        if (!name)
            return fail(err, ERROR_USER, "%s must name the type of each of the %d layers", key, config->layers);
        struct layer_type *type = types;
        while (type->name && !text_equal(type->name, current_name(name)))
            type++;
        if (!type->name)
            return fail(err, ERROR_USER, "%s: %s is not supported", key, name);
        layer_set_add(&type->layers, layer);
    }
    return true;
}

struct layer_set layer_types_every(const struct model_config *config, int interval)
{
    struct layer_set set = {0};
    for (int layer = interval - 1; layer < config->layers; layer += interval)
        layer_set_add(&set, layer);
    return set;
}
