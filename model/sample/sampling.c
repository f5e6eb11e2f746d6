#include "model/sample/sampling.h"

#include "base/memory.h"
#include "model/train/datum.h"

#include <math.h>

static bool resolve_length(struct sampling_params *sampling, int context_length, struct error *err)
{
    if (sampling->prompt_length == 0)
        return fail(err, ERROR_USER, "the prompt is empty");
    if (sampling->prompt_length > context_length)
        return fail(err, ERROR_USER, "the prompt has %d tokens, more than the context length (%d)",
                    sampling->prompt_length, context_length);
    /* One token is always allowed, so that a prompt that fills the context can still be scored. */
    int available = MAX(context_length - sampling->prompt_length, 1);
    if (sampling->max_tokens == SAMPLING_TO_CONTEXT_END)
        sampling->max_tokens = available;
    if (sampling->max_tokens > available)
        return fail(err, ERROR_USER, "the prompt's %d tokens and max_tokens (%d) exceed the context length (%d)",
                    sampling->prompt_length, sampling->max_tokens, context_length);
    return (int64_t)sampling->max_tokens * sampling->completion_count <= SAMPLING_MAX_TOTAL_TOKENS ||
           fail(err, ERROR_USER, "num_samples times max_tokens may be %d at most", SAMPLING_MAX_TOTAL_TOKENS);
}

static bool check_tables(const struct sampling_params *sampling, const struct model_config *config, struct error *err)
{
    const struct logprob_table *targets = &sampling->targets;
    if (MAX(sampling->prompt_top, sampling->completion_top) > config->vocab_size)
        return fail(err, ERROR_USER, "top-k logprobs: the vocabulary has only %d tokens", config->vocab_size);
    for (size_t i = 0; i < (size_t)targets->rows * (size_t)targets->width; i++)
        if (targets->tokens[i] < -1 || targets->tokens[i] >= config->vocab_size)
            return fail(err, ERROR_USER, "target_prompt_logprobs: token %d in row %zu is outside the vocabulary (%d)",
                        targets->tokens[i], i / (size_t)targets->width, config->vocab_size);
    int64_t cells =
        (int64_t)sampling->prompt_length * (sampling->prompt_top + sampling->alternatives + targets->width) +
        (int64_t)sampling->completion_count * sampling->max_tokens * sampling->completion_top;
    return cells <= SAMPLING_MAX_CELLS ||
           fail(err, ERROR_USER, "its tables of logprobs may have %d cells in all: lower k, max_tokens or num_samples",
                SAMPLING_MAX_CELLS);
}

bool sampling_params_resolve(struct sampling_params *sampling, const struct model_config *config, struct error *err)
{
    if (!(sampling->temperature >= 0) || isinf(sampling->temperature))
        return fail(err, ERROR_USER, "temperature must be finite and not negative, not %g", sampling->temperature);
    if (!(sampling->top_p > 0 && sampling->top_p <= 1))
        return fail(err, ERROR_USER, "top_p must be above 0 and at most 1, not %g", sampling->top_p);
    for (int i = 0; i < sampling->stop_string_count; i++)
        if (!sampling->stop_strings[i][0])
            return fail(err, ERROR_USER, "stop: string %d is empty", i);
    return resolve_length(sampling, config->context_length, err) && check_tables(sampling, config, err) &&
           tokens_check(sampling->prompt, (size_t)sampling->prompt_length, 1, "prompt", config, err) &&
           tokens_check(sampling->stop_tokens, (size_t)sampling->stop_token_count, 1, "stop", config, err);
}
