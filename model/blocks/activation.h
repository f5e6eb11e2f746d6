/* The activation of an MLP or of experts, as a setting. */
#pragma once

#include "base/error.h"
#include "kernels/ops/activation.h"
#include "model/setting.h"

#include <jansson.h>

/* The rows for a structure's field `activation` in its table of settings. */
#define ACTIVATION_SETTINGS(structure)                                                                           \
    SETTING("activation", structure, activation.kind), SETTING("activation_alpha", structure, activation.alpha), \
        SETTING("activation_limit", structure, activation.limit)

/* Reads transformers' name of an activation from `key`. A family's MLPs have a gate or not whatever that name is, so
 * the activation must be gated if and only if `fallback` is. */
bool activation_read(const json_t *json, const char *key, enum activation_kind fallback,
                     struct activation_function *out, struct error *err);
