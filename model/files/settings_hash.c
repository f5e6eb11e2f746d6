/* Runs and checkpoints store fingerprints, so the hash of a given model must never change. It is therefore a sum with a
 * term for each name and value in the tables of settings (model/setting.h), and does not depend on any layout. */
#include "model/files/settings_hash.h"

#include "base/memory.h"
#include "base/text.h"
#include "model/block_kind.h"

#include <xxhash.h>

/* Every field of struct model_config has a row. */
static const struct setting model_settings[] = {
    SETTING("layers", model_config, layers),
    SETTING("hidden_size", model_config, hidden_size),
    SETTING("streams", model_config, streams),
    SETTING("vocab_size", model_config, vocab_size),
    SETTING("norm_epsilon", model_config, norm_epsilon),
    SETTING("embedding_scale", model_config, embedding_scale),
    SETTING("zero_centered_norms", model_config, zero_centered_norms),
    SETTING("tied_embeddings", model_config, tied_embeddings),

    /* hash_block covers these. */
    UNHASHED_SETTING(model_config, block_count),
    UNHASHED_SETTING(model_config, blocks),

    /* The hash of the weights' values covers this. */
    UNHASHED_SETTING(model_config, quantization),

    /* The vision model has a fingerprint of its own. */
    UNHASHED_SETTING(model_config, vision),

    /* These change no logprob, so correcting one of them leaves the model its runs and checkpoints. */
    UNHASHED_SETTING(model_config, family),
    UNHASHED_SETTING(model_config, dtype),
    UNHASHED_SETTING(model_config, context_length),
    UNHASHED_SETTING(model_config, end_tokens),
    UNHASHED_SETTING(model_config, end_token_count),
    {0},
};

/* Every field of struct vision_config has a row, except two that change no result: the refusal, and the first of
 * rope_sections, since time has all the frequencies that the other two leave. */
static const struct setting vision_settings[] = {
    SETTING("vision_layers", vision_config, layers),
    SETTING("vision_hidden_size", vision_config, hidden_size),
    SETTING("vision_heads", vision_config, heads),
    SETTING("vision_mlp_size", vision_config, mlp_size),
    SETTING("vision_activation", vision_config, activation),
    SETTING("vision_rope_base", vision_config, rope_base),
    SETTING("position_side", vision_config, position_side),
    SETTING("patch_size", vision_config, patch_size),
    SETTING("frames", vision_config, frames),
    SETTING("merge", vision_config, merge),
    SETTING("min_pixels", vision_config, min_pixels),
    SETTING("max_pixels", vision_config, max_pixels),
    SETTING("red_mean", vision_config, means[0]),
    SETTING("green_mean", vision_config, means[1]),
    SETTING("blue_mean", vision_config, means[2]),
    SETTING("red_deviation", vision_config, deviations[0]),
    SETTING("green_deviation", vision_config, deviations[1]),
    SETTING("blue_deviation", vision_config, deviations[2]),
    SETTING("image_token", vision_config, image_token),
    SETTING("row_frequencies", vision_config, rope_sections[1]),
    SETTING("column_frequencies", vision_config, rope_sections[2]),
    {0},
};

_Static_assert(offsetof(struct vision_config, refusal) == COUNT_OF(vision_settings) * sizeof(int32_t),
               "a field of struct vision_config has no row in vision_settings");
_Static_assert(ACTIVATION_GELU == 4 && ACTIVATION_GELU_TANH == 5, "fingerprints depend on these numbers");

/* Which layers have the first block of each of these kinds is hashed as one mask for each layer, with the bits in this
 * order. Any other block has a term for each of its layers, except a norm, which follows from the other blocks. */
static const char *const masked_kinds[] = {"attention", "delta", "mlp", "shared_expert", "experts", "output"};

static uint64_t term(const char *name, uint64_t index, double value)
{
    return value == 0 ? 0 : XXH3_64bits_withSeed(&value, sizeof value, XXH3_64bits_withSeed(name, strlen(name), index));
}

static uint64_t hash_settings(const struct setting *table, const void *structure, uint64_t index)
{
    uint64_t sum = 0;
    for (const struct setting *setting = table; setting->size > 0; setting++) {
        const void *field = (const char *)structure + setting->offset;
        sum += term(setting->name, index,
                    setting->type == SETTING_BOOL     ? *(const bool *)field
                    : setting->type == SETTING_INT    ? *(const int *)field
                    : setting->type == SETTING_FLOAT  ? (double)*(const float *)field
                    : setting->type == SETTING_DOUBLE ? *(const double *)field
                                                      : 0);
    }
    return sum;
}

/* Returns the terms of one block, and sets its bit in the masks of its layers if it has one. */
static uint64_t hash_block(const struct model_config *config, const struct block_spec *spec, int block, int *masks)
{
    const struct block_kind *kind = block_kind_of(config, block);
    uint64_t base = 0; /* keeps the terms of several blocks of one kind apart */
    for (int earlier = 0; earlier < block; earlier++)
        base += (uint64_t)(block_kind_of(config, earlier) == kind) << 32;
    int bit = 0;
    for (size_t i = 0; base == 0 && i < COUNT_OF(masked_kinds); i++)
        bit |= text_equal(kind->name, masked_kinds[i]) << i;

    uint64_t sum = hash_settings(kind->settings, config->blocks[block].settings, base);
    for (int i = 0; i < spec->tensor_count; i++)
        sum += term("has_bias", base + (uint64_t)(kind->first_tensor_id + i), spec->tensors[i].has_bias);
    for (int layer = 0; layer <= config->layers; layer++) {
        bool has = config_has(config, layer, block);
        masks[layer] |= has ? bit : 0;
        sum += term(kind->name, base + (uint64_t)layer, has && !bit && !text_equal(kind->name, "norm"));
    }
    return sum;
}

/* A config is zeroed, padding included, before it is filled in. So what is left of a copy without the table's fields is
 * all zero, unless the table lacks one. */
static bool check_all_listed(const struct model_config *config, struct error *err)
{
    uint8_t unlisted[sizeof *config];
    memcpy(unlisted, config, sizeof unlisted);
    for (const struct setting *setting = model_settings; setting->size > 0; setting++)
        memset(unlisted + setting->offset, 0, setting->size);
    for (size_t i = 0; i < sizeof unlisted; i++)
        if (unlisted[i] != 0)
            return fail(err, ERROR_SERVER, "the field at byte %zu of struct model_config has no row in %s", i,
                        __FILE__);
    return true;
}

bool settings_hash(const struct model_config *config, uint64_t *out, struct error *err)
{
    struct shard whole = config_unsharded(config);
    int masks[MAX_LAYERS + 1] = {0};
    *out = hash_settings(model_settings, config, 0);
    for (int block = 0; block < config->block_count; block++)
        *out += hash_block(config, &whole.blocks[block], block, masks);
    for (int layer = 0; layer <= config->layers; layer++)
        *out += term("blocks", (uint64_t)layer, masks[layer]);
    return check_all_listed(config, err);
}

uint64_t settings_hash_vision(const struct vision_config *vision)
{
    return hash_settings(vision_settings, vision, 0);
}
