/* A family is a choice among the blocks of model/layers. Its defaults are those of its class in transformers. */
#pragma once

#include "base/error.h"

#include <jansson.h>

struct family {
    const char *name, *architecture;
    const char *multimodal_name, *multimodal_architecture; /* of checkpoints that have it as their text_config */
    bool head_norms, qkv_bias, obeys_attention_bias, obeys_mlp_bias;
    bool zero_centered_norms, gated_attention, has_delta_layers;
    bool has_experts, has_shared_expert;      /* with the latter, routing is always normalized */
    int default_key_heads, default_head_size; /* 0 to derive it */
    int default_context_length;
    double rotary_fraction; /* of a head that is turned; 0 for all */
};

/* By a config.json's model_type and architectures. */
const struct family *family_find(const json_t *json, struct error *err);
