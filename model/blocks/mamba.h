/* Mamba-2: a short convolution of x, B and C, a selective scan, and a gated norm over groups of heads. The ranks of a
 * replica divide the groups between them. */
#pragma once

#include "model/block_kind.h"

#include <jansson.h>

struct mamba_settings {
    int heads, head_size, state_size;
    int groups;               /* the heads of a group share B and C, and are normalized together */
    float min_step, max_step; /* the limits of dt */
    bool has_bias, has_convolution_bias;
};

extern const struct block_kind mamba_block;

/* Reads the settings under the names that Nemotron-H gives them. */
bool mamba_read(const json_t *json, struct mamba_settings *out, struct error *err);
