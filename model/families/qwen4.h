/* What the Qwen4 families share. */
#pragma once

#include "model/family.h"

/* Adds the blocks of a layer's second sublayer that follow its join. */
typedef bool qwen4_feed_forward(const json_t *json, struct model_config *config, struct error *err);

/* Adds all blocks but the n-gram embedding, which must come before them. */
bool qwen4_add_blocks(const json_t *json, int default_index_heads, qwen4_feed_forward *add_feed_forward,
                      struct model_config *config, struct error *err);

/* Reads a model with experts and n-gram embeddings. */
bool qwen4_moe_read(const json_t *json, struct model_config *config, struct error *err);
