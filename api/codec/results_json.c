/* Encodes results as JSON. Only SDKs before 0.18 ask for the results of training and sampling in this form. */
#include "api/codec/results.h"
#include "base/json.h"

#include <float.h>
#include <math.h>
#include <sys/param.h>

/* Clamps to the range of a float, and turns NaN into -FLT_MAX. JSON has no infinity or NaN, and SDKs before 0.18 do not
 * accept null for a number. */
static json_t *finite_number(double value)
{
    return json_real(isnan(value) ? -FLT_MAX : fmax(fmin(value, FLT_MAX), -FLT_MAX));
}

static json_t *number_list(const float *values, size_t count, bool nan_as_null)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_list_add(&list, nan_as_null && isnan(values[i]) ? json_null() : finite_number(values[i]));
    return list;
}

static json_t *trained_to_json(const struct train_result *trained)
{
    json_t *outputs = json_array();
    const float *logprobs = trained->logprobs;
    for (const struct output_shape *shape = trained->shapes; shape < trained->shapes + trained->datum_count; shape++) {
        size_t count = (size_t)shape->length * (size_t)MAX(shape->width, 1);
        json_list_add(&outputs, json_pack("{s{so ss so}}", "logprobs", "data", number_list(logprobs, count, false),
                                          "dtype", "float32", "shape",
                                          json_pack(shape->width ? "[ii]" : "[i]", shape->length, shape->width)));
        logprobs += count;
    }
    const struct loss_summary *summary = &trained->summary;
    return json_pack("{ss so s{so so* so*}}", "loss_fn_output_type", "ArrayRecord", "loss_fn_outputs", outputs,
                     "metrics", "loss:sum", finite_number(summary->sum), "sampler_gap:mean",
                     summary->has_gap ? finite_number(summary->mean_gap) : NULL, "sampler_gap:max",
                     summary->has_gap ? finite_number(summary->max_gap) : NULL);
}

/* A token that was not scored gets null. */
static json_t *top_k_to_json(const struct logprob_table *top, int prompt_length)
{
    if (top->width == 0)
        return json_null();
    json_t *rows = json_array();
    for (int unscored = top->rows; unscored < prompt_length; unscored++)
        json_list_add(&rows, json_null());
    for (size_t first = 0; first < (size_t)top->rows * (size_t)top->width; first += (size_t)top->width) {
        json_t *row = json_array();
        for (size_t i = first; i < first + (size_t)top->width; i++)
            json_list_add(&row, json_pack("[io]", top->tokens[i], finite_number(top->logprobs[i])));
        json_list_add(&rows, row);
    }
    return rows;
}

static json_t *sampled_to_json(const struct sample_result *sampled)
{
    if (sampled->targets.width || sampled->alternatives.width || sampled->completions[0].top.width)
        return json_pack("{ss ss}", "error", "these tables of logprobs are served only as protobuf", "category",
                         "user");
    json_t *sequences = json_array();
    for (const struct completion *completion = sampled->completions; completion < sampled->completions + sampled->count;
         completion++) {
        json_t *tokens = json_array();
        for (int i = 0; i < completion->length; i++)
            json_list_add(&tokens, json_integer(completion->tokens[i]));
        json_list_add(&sequences,
                      json_pack("{ss so so}", "stop_reason", completion->stopped ? "stop" : "length", "tokens", tokens,
                                "logprobs", number_list(completion->logprobs, (size_t)completion->length, false)));
    }
    return json_pack("{so so so}", "sequences", sequences, "prompt_logprobs",
                     sampled->prompt_logprobs
                         ? number_list(sampled->prompt_logprobs, (size_t)sampled->prompt_length, true)
                         : json_null(),
                     "topk_prompt_logprobs", top_k_to_json(&sampled->top, sampled->prompt_length));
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
        return trained_to_json(&result->trained);
    case RESULT_SAMPLED:
        return sampled_to_json(&result->sampled);
    }
    return NULL;
}
