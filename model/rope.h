/* The settings of rotary position embeddings (RoPE), and the frequencies that follow from them. */
#pragma once

#include "base/error.h"
#include "model/setting.h"

#include <jansson.h>

#define MAX_HEAD_SIZE 512

/* The values are part of a model's fingerprint, so new kinds go at the end. */
enum rope_scaling { ROPE_UNSCALED, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN };

/* What the kind of scaling does not use is 0. */
struct rope_settings {
    int size; /* RoPE rotates this many elements of a head; 0 for no RoPE */
    float base;
    enum rope_scaling scaling;
    double factor, original_length;

    /* A frequency that makes at most `low_factor` rotations over the original length is divided by `factor`, and one
     * that makes at least `high_factor` is kept. YaRN calls these beta_slow and beta_fast. */
    double low_factor, high_factor;

    bool truncates;          /* YaRN's blend between the two starts and ends at whole frequencies */
    double attention_factor; /* see rope_amplitude */
    double mscale_all_dim;   /* see rope_softmax_factor */
};

/* The rows of a table of settings for a structure's field `rope`. */
#define ROPE_SETTINGS(structure)                                                                          \
    SETTING("rope_size", structure, rope.size), SETTING("rope_base", structure, rope.base),               \
        SETTING("rope_scaling", structure, rope.scaling), SETTING("rope_factor", structure, rope.factor), \
        SETTING("rope_low_factor", structure, rope.low_factor),                                           \
        SETTING("rope_high_factor", structure, rope.high_factor),                                         \
        SETTING("rope_original_length", structure, rope.original_length),                                 \
        SETTING("rope_truncates", structure, rope.truncates),                                             \
        SETTING("rope_attention_factor", structure, rope.attention_factor),                               \
        SETTING("rope_mscale_all_dim", structure, rope.mscale_all_dim)

/* What a family's RoPE is where config.json does not say. */
struct rope_defaults {
    double base;              /* 0 means 10,000 */
    double fraction;          /* partial_rotary_factor; 0 means the whole head, and that no other value is accepted */
    const json_t *parameters; /* stands for rope_parameters; may be NULL */
};

/* Returns a config's rope_parameters, or its older rope_scaling if that prevails, or NULL. */
const json_t *rope_parameters(const json_t *json);

bool rope_read(const json_t *json, struct rope_defaults defaults, int head_size, int context_length,
               struct rope_settings *out, struct error *err);

/* Writes rope->size / 2 frequencies. */
void rope_frequencies(const struct rope_settings *rope, float *out);

/* Returns the factor on the cosines and sines, which is not 1 under YaRN. */
static inline float rope_amplitude(const struct rope_settings *rope)
{
    return rope->attention_factor != 0 ? (float)rope->attention_factor : 1;
}

/* Returns what latent attention multiplies its softmax scale by: the square of YaRN's mscale for mscale_all_dim. */
double rope_softmax_factor(const struct rope_settings *rope);

/* Returns the context length that YaRN extends a model to, or 0 without YaRN. */
int rope_context_length(const struct rope_settings *rope);
