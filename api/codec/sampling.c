#include "api/codec/sampling.h"

#include "api/codec/chunks.h"
#include "api/codec/fields.h"
#include "base/json.h"
#include "base/secret.h"
#include "base/text.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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

bool sampling_parse_tokens(const json_t *list, struct arena *arena, const int32_t **out, int *count, struct error *err)
{
    int32_t *tokens = arena_new(arena, json_array_size(list), sizeof *tokens, err);
    *out = tokens;
    *count = 0;
    return tokens && read_tokens(list, tokens, count, err);
}

static bool read_prompt(const json_t *prompt, const struct model_config *config, struct arena *arena,
                        struct sampling_params *out, struct error *err)
{
    Wire__Chunk **chunks;
    size_t count;
    struct input_reader reader = {config, arena};
    struct model_input input = {0};
    bool ok = chunks_from_json(prompt, arena, &chunks, &count, err) && chunks_read(chunks, count, &reader, &input, err);
    input_reader_free(&reader);
    out->prompt = input.tokens;
    out->prompt_length = input.length;
    out->images = input.images;
    return ok;
}

/* If `stop` is absent, only the model's end tokens stop a sample. An empty list turns even those off. */
static bool read_stop(const json_t *stop, struct arena *arena, struct sampling_params *out, struct error *err)
{
    size_t count = json_is_string(stop) ? 1 : json_array_size(stop);
    out->stops_at_end_token = !stop || count > 0;
    if ((stop && !json_is_string(stop) && !json_is_array(stop)) || count > SAMPLING_MAX_STOPS)
        return fail(err, ERROR_USER, "it must be a string, or a list of up to %d strings or token ids",
                    SAMPLING_MAX_STOPS);
    if (json_is_integer(json_array_get(stop, 0)))
        return sampling_parse_tokens(stop, arena, &out->stop_tokens, &out->stop_token_count, err);
    out->stop_strings = arena_new(arena, count, sizeof *out->stop_strings, err);
    for (size_t i = 0; out->stop_strings && i < count; i++) {
        const char *text = json_string_value(json_is_string(stop) ? stop : json_array_get(stop, i));
        if (!text)
            return fail(err, ERROR_USER, "a list must hold only strings or only token ids");
        out->stop_strings[out->stop_string_count++] = text;
    }
    return out->stop_strings != NULL;
}

/* Reads a key of logit_bias: a token id in decimal digits. */
static bool read_token_key(const char *key, int32_t *token, struct error *err)
{
    long long id = key[0] && key[strspn(key, "0123456789")] == '\0' ? strtoll(key, NULL, 10) : -1;
    if (id < 0)
        return fail(err, ERROR_USER, "the key \"%.40s\" is not a token id", key);
    if (id > INT32_MAX)
        return fail(err, ERROR_USER, "token %.40s is outside the vocabulary", key);
    *token = (int32_t)id;
    return true;
}

static int compare_biases(const void *a, const void *b)
{
    const struct logit_bias *x = a, *y = b;
    return (x->token > y->token) - (x->token < y->token);
}

static bool read_biases(json_t *object, struct arena *arena, struct penalties *out, struct error *err)
{
    struct logit_bias *biases = arena_new(arena, json_object_size(object), sizeof *biases, err);
    if (!biases)
        return false;
    int count = 0;
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        if (!read_token_key(key, &biases[count].token, err))
            return false;
        if (!json_is_number(value))
            return fail(err, ERROR_USER, "the value for token %d must be a finite number", biases[count].token);
        biases[count++].bias = (float)json_number_value(value);
    }
    qsort(biases, (size_t)count, sizeof *biases, compare_biases);
    for (int i = 1; i < count; i++)
        if (biases[i].token == biases[i - 1].token)
            return fail(err, ERROR_USER, "token %d is there twice", biases[i].token);
    out->biases = biases;
    out->bias_count = count;
    return true;
}

static bool read_penalties(const json_t *object, struct arena *arena, struct sampling_params *out, struct error *err)
{
    double min_p = 0, repetition = 1, presence = 0, frequency = 0;
    json_t *biases = NULL;
    if (!field_number(object, "min_p", &min_p, err) || !field_number(object, "repetition_penalty", &repetition, err) ||
        !field_number(object, "presence_penalty", &presence, err) ||
        !field_number(object, "frequency_penalty", &frequency, err) ||
        !field_object(object, "logit_bias", &biases, err))
        return false;
    if (repetition <= 0)
        return fail(err, ERROR_USER, "repetition_penalty must be above 0 and finite, not %g", repetition);
    out->min_p = (float)min_p;
    /* A tiny repetition penalty must not be rounded to 0, which stands for none. */
    out->penalties = (struct penalties){.repetition = (float)fmin(fmax(repetition, FLT_MIN), FLT_MAX),
                                        .presence = (float)presence,
                                        .frequency = (float)frequency};
    return json_object_size(biases) == 0 || read_biases(biases, arena, &out->penalties, err) ||
           fail_within(err, "logit_bias");
}

bool sampling_parse_draws(const json_t *object, struct arena *arena, struct sampling_params *out, struct error *err)
{
    double temperature = 1, top_p = 1;
    out->seed = secret_number();
    if (!field_uint64_wrapping(object, "seed", &out->seed, err) ||
        !field_number(object, "temperature", &temperature, err) || !field_number(object, "top_p", &top_p, err) ||
        !field_int(object, "top_k", -1, INT_MAX, &out->top_k, err))
        return false;
    out->top_k = MAX(out->top_k, 0);
    out->temperature = (float)temperature;
    out->top_p = (float)(top_p > 0 ? fmax(top_p, FLT_MIN) : top_p);
    return read_penalties(object, arena, out, err);
}

static bool read_sampling_params(const json_t *parameters, struct arena *arena, struct sampling_params *out,
                                 struct error *err)
{
    out->max_tokens = SAMPLING_TO_CONTEXT_END;
    return field_int(parameters, "max_tokens", 1, INT_MAX, &out->max_tokens, err) &&
           sampling_parse_draws(parameters, arena, out, err) &&
           (read_stop(json_member(parameters, "stop"), arena, out, err) || fail_within(err, "stop"));
}

/* Returns -1 if the list has no integer at that index. */
static json_int_t integer_at(const json_t *list, size_t index)
{
    return json_is_integer(json_array_get(list, index)) ? json_integer_value(json_array_get(list, index)) : -1;
}

/* The arrays of a target_table, while they are being filled in. */
struct target_arrays {
    int32_t *row_starts, *columns, *tokens;
};

/* Reads the indexes of a CSR tensor, and returns false if they are invalid. Within a row the columns must increase,
 * because the response lists the logprobs in that order. */
static bool read_sparse_indexes(const json_t *tensor, const struct target_table *table, struct target_arrays arrays)
{
    const json_t *starts = json_member(tensor, "sparse_crow_indices"),
                 *columns = json_member(tensor, "sparse_col_indices");
    int next = 0;
    for (int row = 0; row < table->rows; row++) {
        json_int_t end = integer_at(starts, (size_t)row + 1);
        if (integer_at(starts, (size_t)row) != next || end > table->count)
            return false;
        for (json_int_t previous = -1; next < end; previous = arrays.columns[next++]) {
            json_int_t column = integer_at(columns, (size_t)next);
            if (column <= previous || column >= table->width || arrays.tokens[next] < 0)
                return false;
            arrays.columns[next] = (int32_t)column;
        }
        arrays.row_starts[row + 1] = next;
    }
    return next == table->count;
}

/* Drops the -1s from the tokens of a dense tensor, and indexes the rest. Returns false unless they fill its shape. */
static bool index_dense_tokens(struct target_table *table, struct target_arrays arrays)
{
    if (table->count != (int64_t)table->rows * table->width)
        return false;
    table->count = 0;
    const int32_t *token = arrays.tokens;
    for (int row = 0; row < table->rows; row++) {
        for (int column = 0; column < table->width; column++, token++) {
            arrays.columns[table->count] = column;
            arrays.tokens[table->count] = *token;
            table->count += *token != -1;
        }
        arrays.row_starts[row + 1] = table->count;
    }
    return true;
}

/* Reads target_prompt_logprobs: the tokens to score at each position of the prompt after the first. */
static bool read_targets(const json_t *tensor, struct arena *arena, struct sampling_params *out, struct error *err)
{
    const json_t *data = json_member(tensor, "data");
    json_int_t rows = integer_at(json_member(tensor, "shape"), 0), width = integer_at(json_member(tensor, "shape"), 1);
    if (rows != out->prompt_length - 1 || rows < 1 || width < 1 || width > INT_MAX)
        return fail(err, ERROR_USER,
                    "its shape must be [%d, K]: a row for each token of the prompt but the first, and K from 1 to %d",
                    out->prompt_length - 1, INT_MAX);
    if (json_array_size(data) > SAMPLING_MAX_CELLS)
        return fail(err, ERROR_USER, "it may have %d cells at most", SAMPLING_MAX_CELLS);
    struct target_arrays arrays = {arena_new(arena, (size_t)rows + 1, sizeof(int32_t), err),
                                   arena_new(arena, json_array_size(data), sizeof(int32_t), err),
                                   arena_new(arena, json_array_size(data), sizeof(int32_t), err)};
    struct target_table *table = &out->targets;
    *table = (struct target_table){.rows = (int)rows,
                                   .width = (int)width,
                                   .sparse = json_member(tensor, "sparse_crow_indices") != NULL,
                                   .row_starts = arrays.row_starts,
                                   .columns = arrays.columns,
                                   .tokens = arrays.tokens};
    if (!arrays.row_starts || !arrays.columns || !arrays.tokens ||
        !read_tokens(data, arrays.tokens, &table->count, err))
        return false;
    return (table->sparse ? read_sparse_indexes(tensor, table, arrays) : index_dense_tokens(table, arrays)) ||
           fail(err, ERROR_USER, "its data and indexes do not fit its shape");
}

/* Earlier releases took 0 for false here. */
static bool read_records(const json_t *body, bool *out, struct error *err)
{
    const json_t *value = json_member(body, "record_stability_info");
    return (json_is_number(value) && json_number_value(value) == 0) ||
           field_bool(body, "record_stability_info", out, err);
}

bool sampling_parse(const json_t *body, const struct model_config *config, struct arena *arena,
                    struct sampling_params *out, struct error *err)
{
    if (!read_prompt(json_member(body, "prompt"), config, arena, out, err))
        return fail_within(err, "prompt");
    const json_t *targets = json_member(body, "target_prompt_logprobs");
    if (targets && !read_targets(targets, arena, out, err))
        return fail_within(err, "target_prompt_logprobs");

    json_t *parameters = NULL;
    int last_n = out->prompt_length - 1;
    if (!field_object(body, "sampling_params", &parameters, err) || !read_records(body, &out->records, err) ||
        !field_bool(body, "prompt_logprobs", &out->scores_prompt, err) ||
        !field_int(body, "prompt_logprobs_last_n", 1, out->prompt_length - 1, &last_n, err) ||
        !field_int(body, "topk_prompt_logprobs", 0, SAMPLING_MAX_WIDTH, &out->prompt_top, err) ||
        !field_int(body, "topk_sample_logprobs", 0, SAMPLING_MAX_WIDTH, &out->completion_top, err) ||
        !field_int(body, "prompt_alt_tokens_k", 0, SAMPLING_MAX_WIDTH, &out->alternatives, err))
        return false;
    out->first_scored = out->scores_prompt || out->prompt_top > 0 ? out->prompt_length - last_n : 0;
    return read_sampling_params(parameters, arena, out, err);
}
