/* The part of a model's fingerprint that comes from its config. */
#pragma once

#include "model/config.h"

/* Hashes every setting that changes the logprobs which the model computes. Fails only if the config has a field that
 * the table in settings_hash.c lacks, which is a bug. */
bool settings_hash(const struct model_config *config, uint64_t *out, struct error *err);

uint64_t settings_hash_vision(const struct vision_config *vision);
