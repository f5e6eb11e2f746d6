/* The supported model families. A family is a choice among the blocks of model/layers, and has the defaults of its
 * config class in transformers. */
#pragma once

#include "base/error.h"

#include <jansson.h>

struct family {
    const char *name, *architecture;                       /* as config.json has them in model_type and architectures */
    const char *multimodal_name, *multimodal_architecture; /* of checkpoints whose text_config is this family */
    /* obeys_X means that the family honours the key X of config.json. Most other flags are as in struct
     * model_config. */
    bool head_norms, qkv_bias, obeys_attention_bias, obeys_mlp_bias;
    bool zero_centered_norms, gated_attention, has_delta_layers;
    bool has_experts, has_shared_expert;      /* with a shared expert, routing is always normalized */
    int default_key_heads, default_head_size; /* 0 to derive them from the number of query heads */
    int default_context_length;
    double rotary_fraction; /* how much of each head RoPE rotates by default; 0 for all of it */
};

/* Returns the family that a config.json's model_type and architectures name, or NULL with an error that lists them
 * all. */
const struct family *family_find(const json_t *json, struct error *err);
