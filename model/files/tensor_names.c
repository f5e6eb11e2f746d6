#include "model/files/tensor_names.h"

#include "base/text.h"

struct tensor_name tensor_name_within(const struct model_config *config, struct family_prefixes prefixes, int layer,
                                      int block, const char *within, const char *suffix)
{
    const char *module = config->blocks[block].module;
    struct tensor_name name;
    text_copy(name.text, sizeof name.text, block == config->block_count - 1 ? prefixes.output : prefixes.model);
    if (layer < config->layers)
        text_append(name.text, sizeof name.text, "%s%d.", prefixes.layers ? prefixes.layers : "layers.", layer);
    text_append(name.text, sizeof name.text, "%s%s%s%s", module, module[0] && within[0] ? "." : "", within, suffix);
    return name;
}

struct tensor_name tensor_name_of(const struct model_config *config, struct family_prefixes prefixes,
                                  const struct tensor_cursor *at)
{
    const struct tensor_spec *spec = at->spec;
    return tensor_name_within(config, prefixes, at->layer, at->block, spec->stack.name ? spec->stack.name : spec->name,
                              spec->stack.name || spec->is_vector ? "" : ".weight");
}

struct tensor_name tensor_name_of_bias(const struct model_config *config, struct family_prefixes prefixes,
                                       const struct tensor_cursor *at)
{
    struct tensor_name name = tensor_name_of(config, prefixes, at);
    name.text[strlen(name.text) - strlen("weight")] = '\0';
    text_append(name.text, sizeof name.text, "bias");
    return name;
}

struct tensor_name tensor_name_of_expert(const struct model_config *config, struct family_prefixes prefixes,
                                         const struct tensor_cursor *at, int expert, const char *suffix)
{
    struct tensor_name name = tensor_name_within(config, prefixes, at->layer, at->block, "experts", "");
    text_append(name.text, sizeof name.text, ".%d.%s%s", expert, at->spec->expert_name, suffix);
    return name;
}
