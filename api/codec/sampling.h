/* Parses the JSON body of a sample request, whose route the SDK calls asample. */
#pragma once

#include "base/memory.h"
#include "engine/request.h"

#include <jansson.h>

/* Fills in every field of `out` except completion_count. The others must be zero beforehand. The pointers in `out`
 * point into `body` or the arena. */
bool sampling_parse(const json_t *body, const struct model_config *config, struct arena *arena,
                    struct sampling_params *out, struct error *err);

/* The chat APIs use these two as well. */

/* Reads how tokens are drawn, from an object's members seed, temperature, top_p, top_k, min_p, repetition_penalty,
 * presence_penalty, frequency_penalty and logit_bias. Any of them may be absent, and `object` may be NULL.
 * sampling_params_resolve checks the ranges later. */
bool sampling_parse_draws(const json_t *object, struct arena *arena, struct sampling_params *out, struct error *err);

/* Copies a list of token ids, which may be NULL, into the arena. */
bool sampling_parse_tokens(const json_t *list, struct arena *arena, const int32_t **out, int *count, struct error *err);
