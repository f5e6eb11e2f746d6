/* A family of models, such as Llama or Qwen3. Each is one file in model/families/, which turns config.json into a list
 * of blocks. A file NAME.c there defines NAME_family, and has a line in model/families/families.am. */
#pragma once

#include "base/error.h"
#include "model/config.h"

#include <jansson.h>

/* A model_type and the first of `architectures`, as config.json has them. */
struct family_name {
    const char *model_type, *architecture;
};

/* What the names of a model's tensors start with: "model." and "" in most files. */
struct family_prefixes {
    const char *model, *output;
    const char *layers; /* what follows `model` for a layer's tensors, before its number; NULL for "layers." */
};

struct family {
    struct family_name name;
    struct family_name multimodal; /* of checkpoints whose text_config is this family; or NULLs */
    bool has_vision;               /* those checkpoints have Qwen3.5's vision model (vision_config.h) */

    /* How files may name the tensors, beside the usual way. The unused entries are NULLs. */
    struct family_prefixes prefixes[3];
    const char *embedding; /* the name of its module, or NULL for embed_tokens */

    bool counts_layers; /* `read` sets the number of layers, so config.json need not have num_hidden_layers */
    int default_context_length;

    /* Adds the blocks to a config that has the sizes of the whole model, and may change its other fields. `json` is the
     * text model's part of config.json. It must refuse, by name, each setting that would change a result and that the
     * blocks do not implement. The defaults are those of the family's config class in transformers. */
    bool (*read)(const json_t *json, struct model_config *config, struct error *err);

    /* A JSON object with values for keys that the text model's config may leave out, or NULL. */
    const char *defaults;
};

/* Sets the config's `family` to the one that a config.json names, or fails with an error that lists the choices. */
bool family_find(const json_t *json, struct model_config *config, struct error *err);

const struct family *family_of(const struct model_config *config);

/* Returns the name by which clients and the log know the config's family. */
const char *family_label(const struct model_config *config);
