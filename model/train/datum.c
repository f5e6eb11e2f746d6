#include "model/train/datum.h"

#include <math.h>

/* A shorter shared prefix saves little, and would join unrelated datums into one tree, which fewer threads can work
 * on. */
#define MIN_SHARED_PREFIX 8

const char *const loss_input_names[INPUT_COUNT] = {"weights", "logprobs", "advantages", "sequence_ratio_mask"};

int datum_shared_prefix(const struct datum *previous, const struct datum *datum)
{
    int shared = input_compare(datum_input(previous), datum_input(datum), NULL);
    return shared >= MIN_SHARED_PREFIX ? shared : 0;
}

bool tokens_check(const int32_t *tokens, size_t count, size_t per_position, const char *what,
                  const struct model_config *config, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= config->vocab_size)
            return fail(err, ERROR_USER, "%s: token %d at position %zu is outside the vocabulary (%d)", what, tokens[i],
                        i / per_position, config->vocab_size);
    return true;
}

bool datum_check(const struct datum *datum, const struct model_config *config, struct error *err)
{
    if (datum->length == 0)
        return fail(err, ERROR_USER, "model_input is empty");
    if (datum->length > config->context_length)
        return fail(err, ERROR_USER, "model_input has %d tokens, more than the context length (%d)", datum->length,
                    config->context_length);
    if (!datum->targets)
        return fail(err, ERROR_USER, "loss_fn_inputs lacks target_tokens");
    size_t count = datum_target_count(datum), per_position = datum_targets_per_position(datum);
    if (!tokens_check(datum->tokens, (size_t)datum->length, 1, "model_input", config, err) ||
        !tokens_check(datum->targets, count, per_position, "target_tokens", config, err))
        return false;
    for (enum loss_input input = 0; input < INPUT_COUNT; input++)
        for (size_t i = 0; datum->inputs[input] && i < count; i++)
            if (!isfinite(datum->inputs[input][i]))
                return fail(err, ERROR_USER, "%s is %s at position %zu", loss_input_names[input],
                            isnan(datum->inputs[input][i]) ? "NaN" : "infinite", i / per_position);
    return true;
}
