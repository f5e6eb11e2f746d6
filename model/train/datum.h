/* A datum is one training example: a sequence of tokens, and the targets to predict at each position. */
#pragma once

#include "kernels/ops/logits.h"
#include "model/input.h"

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

    /* The head fills these in from the datum's spans, if the loss uses records (loss.h). */
    const bool *sampled; /* [length]: whether each target lies in a span of sampled tokens */
    int summary_count;
    const struct cell *summaries; /* [summary_count][SUMMARY_CELLS]: see datum_needs_summary */

    struct input_images images;
};

static inline struct model_input datum_input(const struct datum *datum)
{
    return (struct model_input){datum->tokens, datum->length, datum->images};
}

static inline size_t datum_targets_per_position(const struct datum *datum)
{
    return datum->width > 0 ? (size_t)datum->width : 1;
}

static inline size_t datum_target_count(const struct datum *datum)
{
    return (size_t)datum->length * datum_targets_per_position(datum);
}

/* Returns whether a loss that uses records needs a summary of the sampler's distribution at a target. The datum's
 * `summaries` are those of these targets, in order. */
static inline bool datum_needs_summary(const struct datum *datum, size_t target)
{
    return datum->sampled && datum->inputs[INPUT_ADVANTAGES][target] != 0;
}

/* Returns how many logprobs a pass computes for the datum. */
static inline size_t datum_cell_count(const struct datum *datum)
{
    return datum_target_count(datum) + (size_t)datum->summary_count * SUMMARY_CELLS;
}

/* Returns how many floats a pass gives back for the datum: the logprob of each target, and then the baseline of each
 * summary (loss_baseline). */
static inline size_t datum_output_count(const struct datum *datum)
{
    return datum_target_count(datum) + (size_t)datum->summary_count;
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
