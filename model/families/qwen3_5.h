/* What the dense Qwen3.5 shares with the families that build on it. */
#pragma once

#include "model/blocks/attention.h"
#include "model/blocks/delta.h"
#include "model/family.h"

/* The blocks that follow a layer's first join: Gated DeltaNet in some layers, and attention in the others. */
struct token_mixers {
    struct attention_settings attention;
    struct delta_settings delta;
    struct layer_set delta_layers;
};

/* Also makes the config's norms zero-centered. `attention_type` is another name for "full_attention", or NULL. */
bool qwen3_5_read_token_mixers(const json_t *json, int default_key_heads, double default_rope_fraction,
                               const char *attention_type, struct model_config *config, struct token_mixers *out,
                               struct error *err);

void token_mixers_add(struct model_config *config, const struct token_mixers *mixers);

/* Adds the first sublayer, with a norm as its join. */
bool qwen3_5_add_token_mixers(const json_t *json, int default_key_heads, struct model_config *config,
                              struct error *err);
