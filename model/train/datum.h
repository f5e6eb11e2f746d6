/* One training example. */
#pragma once

#include "model/config.h"

/* The numbers that a loss may need for each target. Their order is part of the journal's format. */
enum loss_input { INPUT_WEIGHTS, INPUT_LOGPROBS, INPUT_ADVANTAGES, INPUT_RATIO_MASK, INPUT_COUNT };

extern const char *const loss_input_names[INPUT_COUNT];

/* The client has already shifted the targets: row i holds what should follow tokens[0..i]. */
struct datum {
    int length;
    int width; /* targets in each row; 0 for a flat list of one each */
    const int32_t *tokens;
    const int32_t *targets;
    const float *inputs[INPUT_COUNT]; /* each shaped like the targets, or NULL */
};

static inline size_t datum_row_size(const struct datum *datum)
{
    return datum->width > 0 ? (size_t)datum->width : 1;
}

static inline size_t datum_target_count(const struct datum *datum)
{
    return (size_t)datum->length * datum_row_size(datum);
}

/* How many of its first tokens a datum takes from the one before it instead of computing them. */
int datum_shared_prefix(const struct datum *previous, const struct datum *datum);

bool datum_check(const struct datum *datum, const struct model_config *config, struct error *err);

/* `what` names the tokens in the message, and `row_size` of them make one position. */
bool tokens_check(const int32_t *tokens, size_t count, size_t row_size, const char *what,
                  const struct model_config *config, struct error *err);
