/* What the dense Qwen3.5 shares with the families that build on it. */
#pragma once

#include "model/family.h"

/* Adds the first sublayer, which has attention in some layers and Gated DeltaNet in the others. */
bool qwen3_5_add_token_mixers(const json_t *json, int default_key_heads, struct model_config *config,
                              struct error *err);
