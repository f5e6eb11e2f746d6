#include "model/config.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/block_kind.h"

int layer_set_count(const struct layer_set *set, int end)
{
    int count = __builtin_popcountll(set->bits[end / 64] & (((uint64_t)1 << end % 64) - 1));
    for (int word = 0; word < end / 64; word++)
        count += __builtin_popcountll(set->bits[word]);
    return count;
}

struct layer_set config_other_layers(const struct model_config *config, struct layer_set set)
{
    struct layer_set others = {0};
    for (int layer = 0; layer < config->layers; layer++)
        if (!layer_set_has(&set, layer))
            layer_set_add(&others, layer);
    return others;
}

struct layer_set config_all_layers(const struct model_config *config)
{
    return config_other_layers(config, (struct layer_set){0});
}

struct layer_set config_output_layer(const struct model_config *config)
{
    struct layer_set set = {0};
    layer_set_add(&set, config->layers);
    return set;
}

/* The settings are copied field by field, so that the config's padding stays zero. */
struct block_config *config_add_block(struct model_config *config, const struct block_kind *kind, const char *module,
                                      const void *settings, struct layer_set layers)
{
    config->block_count = MIN(config->block_count, MAX_BLOCKS) + 1;
    struct block_config *block = &config->blocks[config->block_count - 1];
    for (block->kind = 0; block_kinds[block->kind] != kind;)
        block->kind++;
    text_copy(block->module, sizeof block->module, module);
    text_copy(block->adapter_module, sizeof block->adapter_module, module);
    block->layers = layers;
    for (const struct setting *setting = kind->settings; settings && setting->size > 0; setting++)
        memcpy(block->settings + setting->offset, (const char *)settings + setting->offset, setting->size);
    return block;
}

uint32_t config_blocks_of(const struct model_config *config, int layer)
{
    uint32_t mask = 0;
    for (int block = 0; block < config->block_count; block++)
        mask |= (uint32_t)config_has(config, layer, block) << block;
    return mask;
}

struct quantization config_quantization(const struct model_config *config, int layer, int block, int tensor,
                                        int first_input)
{
    const struct quantization_config *all = &config->quantization;
    if (!(all->tensors[block] >> tensor & 1) || !layer_set_has(&all->layers[block], layer))
        return (struct quantization){FORMAT_PLAIN};
    return (struct quantization){all->format, all->scale_type, all->block_columns, first_input % all->block_columns};
}

/* Comparing bytes is safe because a config is zeroed, padding included, before it is filled in. */
bool config_has_same_text_model(const struct model_config *a, const struct model_config *b)
{
    return memcmp((const char *)a, (const char *)b, offsetof(struct model_config, vision)) == 0;
}
