/* Reads the lists of config.json that give each layer a type, such as layer_types. */
#pragma once

#include "base/error.h"
#include "model/config.h"

#include <jansson.h>

struct layer_type {
    const char *name;
    struct layer_set layers;
};

/* If config.json has a list at `key`, sets the layers of each of `types` from it, and refuses any other type. Otherwise
 * they keep their layers. An entry without a name ends `types`. */
bool layer_types_read(const json_t *json, const char *key, const struct model_config *config, struct layer_type *types,
                      struct error *err);

/* Returns the last layer of every `interval`. */
struct layer_set layer_types_every(const struct model_config *config, int interval);
