/* Encodes results as JSON. Only SDKs before 0.18 ask for the results of training and sampling in this form. */
#include "api/codec/result_writer.h"
#include "api/codec/results.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define NUMBERS_PER_BATCH 64

/* The text must be short. */
PRINTF_LIKE(2, 3) static void print(struct result_writer *writer, const char *format, ...)
{
    char text[128];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    result_writer_append(writer, text, strlen(text));
}

/* Clamps to the range of a float, and turns NaN into -FLT_MAX. JSON has no infinity or NaN, and SDKs before 0.18 do not
 * accept null for a number. A whole number gets a decimal point, so that Python reads it as a float. */
static void print_finite(struct result_writer *writer, const char *before, double value)
{
    value = isnan(value) ? -FLT_MAX : fmax(fmin(value, FLT_MAX), -FLT_MAX);
    print(writer, value == trunc(value) ? "%s%.1f" : "%s%.17g", before, value);
}

static const char *comma_before(size_t index)
{
    return index > 0 ? "," : "";
}

static void encode_tokens(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const int32_t *tokens = array->source;
    for (size_t i = first; i < end; i++)
        print(writer, "%s%d", comma_before(i), tokens[i]);
}

static void encode_logprobs(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const float *logprobs = array->source;
    for (size_t i = first; i < end; i++)
        print_finite(writer, comma_before(i), logprobs[i]);
}

static void encode_prompt_logprobs(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const float *logprobs = array->source;
    for (size_t i = first; i < end; i++) {
        if (isnan(logprobs[i]))
            print(writer, "%snull", comma_before(i));
        else
            print_finite(writer, comma_before(i), logprobs[i]);
    }
}

/* Each token of the prompt has a list of [token, logprob], or null if it was not scored. */
static void encode_prompt_top_k(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const struct sample_result *sampled = array->source;
    const struct logprob_table *top = &sampled->top;
    size_t width = (size_t)top->width, unscored = (size_t)(sampled->prompt_length - top->rows);
    for (size_t i = first; i < MIN(end, unscored); i++)
        print(writer, "%snull", comma_before(i));
    for (size_t i = MAX(first, unscored); i < end; i++) {
        size_t cell = i - unscored, column = cell % width;
        print(writer, "%s%s[%d", comma_before(i), column == 0 ? "[" : "", top->tokens[cell]);
        print_finite(writer, ",", top->logprobs[cell]);
        print(writer, column == width - 1 ? "]]" : "]");
    }
}

static void print_list(struct result_writer *writer, result_array_encoder *encode, const void *source, size_t count)
{
    print(writer, "[");
    result_writer_add_array(writer, (struct result_array){encode, source, count, NUMBERS_PER_BATCH});
    print(writer, "]");
}

static void print_nullable_list(struct result_writer *writer, result_array_encoder *encode, const void *source,
                                size_t count)
{
    if (source)
        print_list(writer, encode, source, count);
    else
        print(writer, "null");
}

/* Each datum is a section, and the last section has the rest. */
static bool describe_trained(struct result_writer *writer)
{
    const struct train_result *trained = &writer->result.trained;
    if (writer->section == 0)
        print(writer, "{\"loss_fn_output_type\":\"ArrayRecord\",\"loss_fn_outputs\":[");
    if (writer->section < (size_t)trained->datum_count) {
        const struct output_shape *shape = &trained->shapes[writer->section];
        size_t count = (size_t)shape->length * (size_t)MAX(shape->width, 1);
        print(writer, "%s{\"logprobs\":{\"data\":", comma_before(writer->section));
        print_list(writer, encode_logprobs, trained->logprobs + writer->values, count);
        print(writer, ",\"dtype\":\"float32\",\"shape\":[%d", shape->length);
        if (shape->width)
            print(writer, ",%d", shape->width);
        print(writer, "]}}");
        writer->values += count;
        return true;
    }
    print_finite(writer, "],\"metrics\":{\"loss:sum\":", trained->metrics.sum);
    if (trained->metrics.has_gap) {
        print_finite(writer, ",\"sampler_gap:mean\":", trained->metrics.mean_gap);
        print_finite(writer, ",\"sampler_gap:max\":", trained->metrics.max_gap);
    }
    print(writer, "}}");
    return false;
}

/* Each completion is a section, and the last section has the rest. */
static bool describe_sampled(struct result_writer *writer)
{
    const struct sample_result *sampled = &writer->result.sampled;
    const struct logprob_table *top = &sampled->top;
    if (sampled->targets.width || sampled->alternatives.width || sampled->completions[0].top.width) {
        print(writer, "{\"error\":\"these tables of logprobs are served only as protobuf\",\"category\":\"user\"}");
        return false;
    }
    if (writer->section == 0)
        print(writer, "{\"sequences\":[");
    if (writer->section < (size_t)sampled->count) {
        const struct completion *completion = &sampled->completions[writer->section];
        print(writer, "%s{\"stop_reason\":\"%s\",\"tokens\":", comma_before(writer->section),
              completion->stopped ? "stop" : "length");
        print_list(writer, encode_tokens, completion->tokens, (size_t)completion->length);
        print(writer, ",\"logprobs\":");
        print_list(writer, encode_logprobs, completion->logprobs, (size_t)completion->length);
        print(writer, "}");
        return true;
    }
    print(writer, "],\"prompt_logprobs\":");
    print_nullable_list(writer, encode_prompt_logprobs, sampled->prompt_logprobs, (size_t)sampled->prompt_length);
    print(writer, ",\"topk_prompt_logprobs\":");
    print_nullable_list(writer, encode_prompt_top_k, top->width ? sampled : NULL,
                        (size_t)(sampled->prompt_length - top->rows) + (size_t)top->rows * (size_t)top->width);
    print(writer, "}");
    return false;
}

bool result_format_json(struct result_writer *writer)
{
    return writer->result.kind == RESULT_TRAINED ? describe_trained(writer) : describe_sampled(writer);
}

json_t *result_to_json(const struct result *result)
{
    switch (result->kind) {
    case RESULT_READY:
        return json_pack("{ss ss*}", "model_id", result->run, "path", result->path);
    case RESULT_STEPPED:
        return json_pack("{s{sf}}", "metrics", "unclipped_grad_l2:mean", result->gradient_norm);
    case RESULT_SAVED:
        return json_pack("{ss}", "path", result->path);
    case RESULT_SAMPLER_MADE:
        return json_pack("{ss}", "sampling_session_id", result->sampler);
    case RESULT_FAILED:
        return json_pack("{ss ss}", "error", result->error.message, "category",
                         result->error.kind == ERROR_SERVER ? "server" : "user");
    case RESULT_TRAINED:
    case RESULT_SAMPLED:
        break;
    }
    return NULL;
}
