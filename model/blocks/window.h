/* Attention in a model whose layers may have a sliding window. The windowed layers get a block of their own. */
#pragma once

#include "model/blocks/attention.h"

/* What a family's windows are where config.json does not say. */
struct window_defaults {
    int size;                 /* sliding_window; 0 if the model has no window, whatever that key says */
    struct layer_set layers;  /* those that layer_types calls sliding_attention */
    bool ignores_layer_types; /* the family has no such key, so a list that names other layers is refused */

    const struct rope_settings *rope; /* of the windowed layers; NULL if it is that of the others */
    const char *adapter_module;       /* see struct block_config; NULL for "self_attn" */
};

/* Reads sliding_window and layer_types, and adds attention with these settings to every layer, as "self_attn". */
bool window_add_attention(const json_t *json, struct model_config *config, const struct attention_settings *settings,
                          struct window_defaults defaults, struct error *err);

/* Reads Qwen's use_sliding_window. The window is in `every_layer`, or else in those from max_window_layers on. */
bool window_read_qwen(const json_t *json, const struct model_config *config, bool every_layer,
                      struct window_defaults *out, struct error *err);
