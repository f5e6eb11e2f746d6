/* Runs and checkpoints store fingerprints, so the hash of a given model must never change. It is therefore made from
 * the names and values in the table below, and not from the struct's layout. A value of zero adds nothing, so a new
 * setting keeps the earlier models' hashes if it is zero for them. */
#include "model/files/settings_hash.h"

#include "base/memory.h"

#include <xxhash.h>

enum setting_type { NOT_HASHED, SETTING_BYTE, SETTING_INT, SETTING_FLOAT, SETTING_DOUBLE };

#define MEMBER(name) (((struct model_config *)NULL)->name)
#define PLACE(name) offsetof(struct model_config, name), sizeof MEMBER(name)
/* clang-format off */
#define TYPE_OF(value) _Generic(value, bool: SETTING_BYTE, uint8_t: SETTING_BYTE, int: SETTING_INT, \
                                unsigned: SETTING_INT, float: SETTING_FLOAT, double: SETTING_DOUBLE)
/* clang-format on */
#define SCALAR(name) PLACE(name), sizeof MEMBER(name), TYPE_OF(MEMBER(name))
#define ARRAY(name) PLACE(name), sizeof MEMBER(name)[0], TYPE_OF(MEMBER(name)[0])

/* Every field of struct model_config has a row. The names are hashed, so they stay when a field is renamed. */
static const struct setting {
    const char *name;
    size_t offset, size, element_size;
    enum setting_type type;
} settings[] = {
    {"layers", SCALAR(layers)},
    {"hidden_size", SCALAR(hidden_size)},
    {"vocab_size", SCALAR(vocab_size)},
    {"blocks", ARRAY(blocks)},
    {"norm_epsilon", SCALAR(norm_epsilon)},
    {"zero_centered_norms", SCALAR(zero_centered_norms)},
    {"tied_embeddings", SCALAR(tied_embeddings)},
    {"has_bias", ARRAY(has_bias)},
    {"query_heads", SCALAR(query_heads)},
    {"key_heads", SCALAR(key_heads)},
    {"head_size", SCALAR(head_size)},
    {"head_norms", SCALAR(head_norms)},
    {"gated_attention", SCALAR(gated_attention)},
    {"rope_size", SCALAR(rope_size)},
    {"rope_base", SCALAR(rope.base)},
    {"rope_scaling", SCALAR(rope.scaling)},
    {"rope_factor", SCALAR(rope.factor)},
    {"rope_low_factor", SCALAR(rope.low_factor)},
    {"rope_high_factor", SCALAR(rope.high_factor)},
    {"rope_original_length", SCALAR(rope.original_length)},
    {"delta_heads", SCALAR(delta_heads)},
    {"delta_key_heads", SCALAR(delta_key_heads)},
    {"delta_key_size", SCALAR(delta_key_size)},
    {"delta_value_size", SCALAR(delta_value_size)},
    {"mlp_size", SCALAR(mlp_size)},
    {"experts", SCALAR(experts)},
    {"experts_per_token", SCALAR(experts_per_token)},
    {"expert_size", SCALAR(expert_size)},
    {"normalized_routing", SCALAR(normalized_routing)},

    /* These follow from `rope`, and their last bits may depend on the C library's powf. */
    {NULL, PLACE(rope_frequencies)},
    /* These change no logprob, so correcting one of them leaves the model its runs and checkpoints. */
    {NULL, PLACE(family)},
    {NULL, PLACE(dtype)},
    {NULL, PLACE(context_length)},
    {NULL, PLACE(end_tokens)},
    {NULL, PLACE(end_token_count)},
};

static double read_value(enum setting_type type, const void *field)
{
    return type == SETTING_BYTE    ? *(const uint8_t *)field
           : type == SETTING_INT   ? *(const int *)field
           : type == SETTING_FLOAT ? (double)*(const float *)field
                                   : *(const double *)field;
}

bool settings_hash(const struct model_config *config, uint64_t *out, struct error *err)
{
    /* A config is zeroed, padding included, before it is filled in. So what is left of a copy without the table's
     * fields is all zero, unless the table lacks one. */
    uint8_t unlisted[sizeof *config];
    memcpy(unlisted, config, sizeof unlisted);
    *out = 0;
    for (const struct setting *setting = settings; setting < settings + COUNT_OF(settings); setting++) {
        memset(unlisted + setting->offset, 0, setting->size);
        for (size_t i = 0; setting->type != NOT_HASHED && i < setting->size / setting->element_size; i++) {
            double value =
                read_value(setting->type, (const char *)config + setting->offset + i * setting->element_size);
            if (value != 0)
                *out += XXH3_64bits_withSeed(&value, sizeof value,
                                             XXH3_64bits_withSeed(setting->name, strlen(setting->name), i));
        }
    }
    for (size_t i = 0; i < sizeof unlisted; i++)
        if (unlisted[i] != 0)
            return fail(err, ERROR_SERVER, "the field at byte %zu of struct model_config has no row in %s", i,
                        __FILE__);
    return true;
}
