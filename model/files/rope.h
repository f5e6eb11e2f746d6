/* Reads the settings of rotary position embeddings (RoPE) from config.json. */
#pragma once

#include "model/config.h"

#include <jansson.h>

/* Sets the config's `rope`, `rope_size` and `rope_frequencies`. Its head size and context length must be set already.
 * `default_fraction` is the family's partial_rotary_factor, and if that is 1, no other value is accepted. */
bool rope_read(const json_t *json, double default_fraction, struct model_config *config, struct error *err);
