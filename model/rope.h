/* The settings of rotary position embeddings (RoPE), and the frequencies that follow from them. */
#pragma once

#include "base/error.h"
#include "model/setting.h"

#include <jansson.h>

#define MAX_HEAD_SIZE 512

/* The values are part of a model's fingerprint, so new kinds go at the end. */
enum rope_scaling { ROPE_UNSCALED, ROPE_LINEAR, ROPE_LLAMA3 };

/* What the kind of scaling does not use is 0. */
struct rope_settings {
    int size; /* RoPE rotates this many elements of a head; 0 for no RoPE */
    float base;
    enum rope_scaling scaling;
    double factor, low_factor, high_factor, original_length;
};

/* The rows of a table of settings for a structure's field `rope`. */
#define ROPE_SETTINGS(structure)                                                                          \
    SETTING("rope_size", structure, rope.size), SETTING("rope_base", structure, rope.base),               \
        SETTING("rope_scaling", structure, rope.scaling), SETTING("rope_factor", structure, rope.factor), \
        SETTING("rope_low_factor", structure, rope.low_factor),                                           \
        SETTING("rope_high_factor", structure, rope.high_factor),                                         \
        SETTING("rope_original_length", structure, rope.original_length)

/* What a family's RoPE is where config.json does not say. */
struct rope_defaults {
    double base;     /* 0 means 10,000 */
    double fraction; /* partial_rotary_factor; 0 means the whole head, and that no other value is accepted */
};

bool rope_read(const json_t *json, struct rope_defaults defaults, int head_size, int context_length,
               struct rope_settings *out, struct error *err);

/* Writes rope->size / 2 frequencies. */
void rope_frequencies(const struct rope_settings *rope, float *out);
