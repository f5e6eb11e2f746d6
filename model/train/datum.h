/* A datum is one training example: a sequence of tokens, and the targets to predict at each position. */
#pragma once

#include "model/config.h"

/* The arrays of loss_fn_inputs, which give a loss one number for each target. Their order is part of the journal's
 * format. */
enum loss_input { INPUT_WEIGHTS, INPUT_LOGPROBS, INPUT_ADVANTAGES, INPUT_RATIO_MASK, INPUT_COUNT };

extern const char *const loss_input_names[INPUT_COUNT];

/* The client has already shifted the targets: those at position i are the tokens that should follow tokens[0..i]. */
struct datum {
    int length;
    int width; /* targets at each position, or 0 if they came as a flat list, which has one at each */
    const int32_t *tokens;
    const int32_t *targets;
    const float *inputs[INPUT_COUNT]; /* each shaped like the targets, or NULL */
};

static inline size_t datum_targets_per_position(const struct datum *datum)
{
    return datum->width > 0 ? (size_t)datum->width : 1;
}

static inline size_t datum_target_count(const struct datum *datum)
{
    return (size_t)datum->length * datum_targets_per_position(datum);
}

/* Returns the length of the prefix that `datum` shares with `previous` and need not compute again. A common prefix that
 * is too short to be worth sharing counts as 0. */
int datum_shared_prefix(const struct datum *previous, const struct datum *datum);

/* Checks a datum's length, that its tokens are in the vocabulary, and that its loss inputs are finite. */
bool datum_check(const struct datum *datum, const struct model_config *config, struct error *err);

/* Checks that tokens are in the vocabulary. An error calls them `what`, and counts `per_position` of them as one
 * position. */
bool tokens_check(const int32_t *tokens, size_t count, size_t per_position, const char *what,
                  const struct model_config *config, struct error *err);
