/* What config.json says of rotary position embeddings. */
#pragma once

#include "model/config.h"

#include <jansson.h>

/* Given the head size and the context length. A family that usually turns its heads whole cannot do otherwise. */
bool rope_read(const json_t *json, double default_fraction, struct model_config *config, struct error *err);
