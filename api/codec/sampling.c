#include "api/codec/sampling.h"

#include "api/codec/fields.h"
#include "base/json.h"
#include "base/secret.h"
#include "base/text.h"

#include <float.h>
#include <limits.h>
#include <math.h>

/* Appends the list's tokens at tokens[*count]. The caller has made room for them. */
static bool read_tokens(const json_t *list, int32_t *tokens, int *count, struct error *err)
{
    const json_t *token;
    size_t index;
    json_array_foreach (list, index, token) {
        if (!json_is_integer(token) || json_integer_value(token) < INT32_MIN || json_integer_value(token) > INT32_MAX)
            return fail(err, ERROR_USER, "the token at position %d is outside the vocabulary", *count);
        tokens[(*count)++] = (int32_t)json_integer_value(token);
    }
    return true;
}

static bool read_prompt(const json_t *prompt, struct arena *arena, struct sampling_params *out, struct error *err)
{
    const json_t *chunks = json_member(prompt, "chunks"), *chunk;
    size_t index, length = 0;
    json_array_foreach (chunks, index, chunk) {
        const char *type = json_string_value(json_member(chunk, "type"));
        if ((type && !text_equal(type, "encoded_text")) || !json_is_array(json_member(chunk, "tokens")))
            return fail(err, ERROR_USER, "chunk %zu is of type %.40s, and this server takes only text tokens", index,
                        type ? type : "unknown");
        length += json_array_size(json_member(chunk, "tokens"));
    }
    int32_t *tokens = arena_new(arena, length, sizeof *tokens, err);
    out->prompt = tokens;
    json_array_foreach (chunks, index, chunk)
        if (tokens && !read_tokens(json_member(chunk, "tokens"), tokens, &out->prompt_length, err))
            return false;
    return tokens != NULL;
}

/* If `stop` is absent, only the model's end tokens stop a sample. An empty list turns even those off. */
static bool read_stop(const json_t *stop, struct arena *arena, struct sampling_params *out, struct error *err)
{
    size_t count = json_is_string(stop) ? 1 : json_array_size(stop);
    out->stops_at_end_token = !stop || count > 0;
    if ((stop && !json_is_string(stop) && !json_is_array(stop)) || count > SAMPLING_MAX_STOPS)
        return fail(err, ERROR_USER, "it must be a string, or a list of up to %d strings or token ids",
                    SAMPLING_MAX_STOPS);
    if (json_is_integer(json_array_get(stop, 0))) {
        int32_t *tokens = arena_new(arena, count, sizeof *tokens, err);
        out->stop_tokens = tokens;
        return tokens && read_tokens(stop, tokens, &out->stop_token_count, err);
    }
    out->stop_strings = arena_new(arena, count, sizeof *out->stop_strings, err);
    for (size_t i = 0; out->stop_strings && i < count; i++) {
        const char *text = json_string_value(json_is_string(stop) ? stop : json_array_get(stop, i));
        if (!text)
            return fail(err, ERROR_USER, "a list must hold only strings or only token ids");
        out->stop_strings[out->stop_string_count++] = text;
    }
    return out->stop_strings != NULL;
}

static bool read_sampling_params(const json_t *parameters, struct arena *arena, struct sampling_params *out,
                                 struct error *err)
{
    double temperature = 1, top_p = 1;
    out->max_tokens = SAMPLING_TO_CONTEXT_END;
    out->seed = secret_number();
    if (!field_int(parameters, "max_tokens", 1, INT_MAX, &out->max_tokens, err) ||
        !field_uint64_wrapping(parameters, "seed", &out->seed, err) ||
        !field_number(parameters, "temperature", &temperature, err) ||
        !field_number(parameters, "top_p", &top_p, err) ||
        !field_int(parameters, "top_k", -1, INT_MAX, &out->top_k, err))
        return false;
    out->top_k = MAX(out->top_k, 0);
    out->temperature = (float)temperature;
    out->top_p = (float)(top_p > 0 ? fmax(top_p, FLT_MIN) : top_p);
    return read_stop(json_member(parameters, "stop"), arena, out, err) || fail_within(err, "stop");
}

/* Returns -1 if the list has no integer at that index. */
static json_int_t integer_at(const json_t *list, size_t index)
{
    return json_is_integer(json_array_get(list, index)) ? json_integer_value(json_array_get(list, index)) : -1;
}

/* Expands the `count` tokens of a CSR tensor into `dense`, with -1 elsewhere. Returns false if the indexes are invalid.
 * Within a row the columns must increase, because the response lists the logprobs in that order. */
static bool scatter_sparse_targets(const json_t *tensor, const int32_t *values, int count, int32_t *dense,
                                   const struct logprob_table *shape)
{
    const json_t *starts = json_member(tensor, "sparse_crow_indices"),
                 *columns = json_member(tensor, "sparse_col_indices");
    json_int_t next = 0;
    for (size_t i = 0; i < (size_t)shape->rows * (size_t)shape->width; i++)
        dense[i] = -1;
    for (size_t row = 0; row < (size_t)shape->rows; row++) {
        if (integer_at(starts, row) != next || integer_at(starts, row + 1) > count)
            return false;
        for (json_int_t previous = -1; next < integer_at(starts, row + 1);
             previous = integer_at(columns, (size_t)next++)) {
            json_int_t column = integer_at(columns, (size_t)next);
            if (column <= previous || column >= shape->width || values[next] < 0)
                return false;
            dense[row * (size_t)shape->width + (size_t)column] = values[next];
        }
    }
    return next == count;
}

/* Reads target_prompt_logprobs: the tokens to score at each position of the prompt after the first. */
static bool read_targets(const json_t *tensor, struct arena *arena, struct sampling_params *out, struct error *err)
{
    const json_t *data = json_member(tensor, "data");
    json_int_t rows = integer_at(json_member(tensor, "shape"), 0), width = integer_at(json_member(tensor, "shape"), 1);
    if (rows != out->prompt_length - 1 || rows < 1 || width < 1 || width > SAMPLING_MAX_CELLS / rows)
        return fail(err, ERROR_USER,
                    "its shape must be [%d, K]: a row for each token of the prompt but the first, and %d cells at most",
                    out->prompt_length - 1, SAMPLING_MAX_CELLS);
    int count = 0;
    int32_t *values = arena_new(arena, json_array_size(data), sizeof *values, err);
    if (!values || !read_tokens(data, values, &count, err))
        return false;
    out->sparse_targets = json_member(tensor, "sparse_crow_indices");
    int32_t *dense = out->sparse_targets ? arena_new(arena, (size_t)(rows * width), sizeof *dense, err) : values;
    out->targets = (struct logprob_table){(int)rows, (int)width, dense};
    return dense && ((out->sparse_targets ? scatter_sparse_targets(tensor, values, count, dense, &out->targets)
                                          : count == rows * width) ||
                     fail(err, ERROR_USER, "its data and indexes do not fit its shape"));
}

bool sampling_parse(const json_t *body, struct arena *arena, struct sampling_params *out, struct error *err)
{
    if (!read_prompt(json_member(body, "prompt"), arena, out, err))
        return fail_within(err, "prompt");
    const json_t *targets = json_member(body, "target_prompt_logprobs");
    if (targets && !read_targets(targets, arena, out, err))
        return fail_within(err, "target_prompt_logprobs");

    json_t *parameters = NULL;
    int last_n = out->prompt_length - 1;
    if (!field_unsupported(body, "record_stability_info", err))
        return fail_within(err, "the stable_reinforce loss is not available, so choose another loss_fn, such as "
                                "importance_sampling");
    if (!field_object(body, "sampling_params", &parameters, err) ||
        !field_bool(body, "prompt_logprobs", &out->scores_prompt, err) ||
        !field_int(body, "prompt_logprobs_last_n", 1, out->prompt_length - 1, &last_n, err) ||
        !field_int(body, "topk_prompt_logprobs", 0, SAMPLING_MAX_WIDTH, &out->prompt_top, err) ||
        !field_int(body, "topk_sample_logprobs", 0, SAMPLING_MAX_WIDTH, &out->completion_top, err) ||
        !field_int(body, "prompt_alt_tokens_k", 0, SAMPLING_MAX_WIDTH, &out->alternatives, err))
        return false;
    out->first_scored = out->scores_prompt || out->prompt_top > 0 ? out->prompt_length - last_n : 0;
    return read_sampling_params(parameters, arena, out, err);
}
