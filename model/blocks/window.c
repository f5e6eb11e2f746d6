#include "model/blocks/window.h"

#include "base/text.h"
#include "model/blocks/layer_types.h"
#include "model/json_file.h"

static void add_unless_unused(struct model_config *config, const struct attention_settings *settings,
                              struct layer_set layers, const char *adapter_module)
{
    if (layer_set_count(&layers, config->layers) == 0)
        return;
    struct block_config *block = config_add_block(config, &attention_block, "self_attn", settings, layers);
    if (adapter_module)
        text_copy(block->adapter_module, sizeof block->adapter_module, adapter_module);
}

bool window_add_attention(const json_t *json, struct model_config *config, const struct attention_settings *settings,
                          struct window_defaults defaults, struct error *err)
{
    bool has_window = defaults.size > 0 && !json_is_null(json_object_get(json, "sliding_window"));
    struct layer_set usual = has_window ? defaults.layers : (struct layer_set){0};
    struct layer_type types[] = {{"sliding_attention", usual}, {"full_attention"}, {0}};
    if (!layer_types_read(json, "layer_types", config, types, err))
        return false;
    struct layer_set sliding = types[0].layers;
    bool is_used = layer_set_count(&sliding, config->layers) > 0;
    if (is_used && !has_window)
        return fail(err, ERROR_USER, "layer_types has sliding_attention, but the model has no sliding_window");
    if (defaults.ignores_layer_types && memcmp(&sliding, &usual, sizeof usual) != 0)
        return fail(err, ERROR_USER, "layer_types: in this family, either all layers have a sliding window or none");

    struct attention_settings windowed = *settings;
    windowed.rope = defaults.rope ? *defaults.rope : settings->rope;
    if (is_used && !json_read_size(json, "sliding_window", defaults.size, &windowed.window, err))
        return false;
    add_unless_unused(config, settings, config_other_layers(config, sliding), defaults.adapter_module);
    add_unless_unused(config, &windowed, sliding, defaults.adapter_module);
    return true;
}

bool window_read_qwen(const json_t *json, const struct model_config *config, bool every_layer,
                      struct window_defaults *out, struct error *err)
{
    bool is_used;
    if (!json_read_flag(json, "use_sliding_window", &is_used, err))
        return false;
    *out = (struct window_defaults){is_used ? 4096 : 0, .ignores_layer_types = every_layer};
    const json_t *first = json_member(json, "max_window_layers");
    if (is_used && first && !json_is_integer(first))
        return fail(err, ERROR_USER, "max_window_layers must be a whole number");
    for (int layer = 0; layer < config->layers; layer++)
        if (every_layer || layer >= (first ? json_integer_value(first) : 28))
            layer_set_add(&out->layers, layer);
    return true;
}
