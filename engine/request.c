#include "engine/request.h"

#include "base/text.h"

_Static_assert(sizeof(int) == 4 && sizeof(enum request_kind) == 4 && sizeof(enum optimizer_id) == 4 &&
                   sizeof(bool) == 1 && sizeof(size_t) == 8 && sizeof(enum image_format) == 4,
               "the stored format relies on these");

const char *const checkpoint_folders[CHECKPOINT_KINDS] = {"weights", "sampler_weights", "external_weights"};

bool error_codec(struct codec *codec, struct error *error)
{
    const char *message = error->message;
    codec_value(codec, error->kind);
    codec_text(codec, &message);
    if (message != error->message)
        text_copy(error->message, sizeof error->message, message ? message : "");
    return !codec->failed;
}

static void datum_codec(struct codec *codec, struct datum *datum)
{
    codec_value(codec, datum->length);
    codec_value(codec, datum->width);
    codec_array(codec, datum->tokens, (size_t)datum->length);
    codec_array(codec, datum->targets, datum_target_count(datum));
    for (enum loss_input input = 0; input < INPUT_COUNT; input++)
        codec_array(codec, datum->inputs[input], datum_target_count(datum));
}

/* The journal has its own copy of what a datum needs from records, so a replay does not depend on those. */
static void summaries_codec(struct codec *codec, struct datum *datum)
{
    codec_array(codec, datum->sampled, (size_t)datum->length);
    codec_value(codec, datum->summary_count);
    codec_array(codec, datum->summaries, (size_t)datum->summary_count * SUMMARY_CELLS);
}

/* Only the first of equal images is written in full, and any other as its digest. `earlier` has the first ones. */
static void image_codec(struct codec *codec, struct image *image, struct table *earlier)
{
    codec_value(codec, image->digest);
    if (!codec_require(codec, image->digest[IMAGE_DIGEST_SIZE - 1] == '\0'))
        return;
    const struct image *first = table_get(earlier, image->digest);
    if (first) {
        *image = *first;
        return;
    }
    codec_value(codec, image->grid);
    codec_value(codec, image->file.format);
    codec_value(codec, image->file.size);
    codec_array(codec, image->file.bytes, image->file.size);
    if (codec_require(codec, image->file.format < IMAGE_FORMATS))
        codec->failed = !table_add(earlier, image->digest, image, codec->err);
}

static void images_codec(struct codec *codec, struct input_images *images, struct table *earlier)
{
    codec_list(codec, images->each, images->count);
    for (int i = 0; i < images->count; i++) {
        codec_value(codec, images->each[i].position);
        codec_value(codec, images->each[i].rotary_position);
        image_codec(codec, &images->each[i].image, earlier);
    }
}

static void train_images_codec(struct codec *codec, struct train_request *training)
{
    struct table earlier = {0};
    codec_value(codec, training->vision_fingerprint);
    for (int i = 0; i < training->datum_count; i++)
        images_codec(codec, &training->datums[i].images, &earlier);
    table_free(&earlier);
}

bool train_request_codec(struct codec *codec, struct train_request *training, bool has_images)
{
    codec_value(codec, training->loss.kind);
    codec_value(codec, training->loss.settings);
    codec_value(codec, training->forward_only);
    codec_list(codec, training->datums, training->datum_count);
    for (int i = 0; i < training->datum_count; i++) {
        datum_codec(codec, &training->datums[i]);
        if (loss_uses_records(&training->loss))
            summaries_codec(codec, &training->datums[i]);
    }
    if (has_images)
        train_images_codec(codec, training);
    return !codec->failed;
}

static bool step_codec(struct codec *codec, bool names_optimizer, struct optimizer_settings *settings)
{
    if (names_optimizer)
        codec_value(codec, settings->optimizer);
    else
        settings->optimizer = OPTIMIZER_ADAMW;
    if (!codec_require(codec, settings->optimizer < OPTIMIZER_COUNT))
        return false;
    for (int i = 0; i < optimizer_setting_count(settings->optimizer); i++)
        codec_value(codec, settings->values[i]);
    return !codec->failed;
}

bool request_codec(struct codec *codec, struct request *request)
{
    bool has_images = request->kind == REQUEST_TRAIN && train_request_has_images(&request->training);
    enum request_kind stored = has_images ? REQUEST_TRAIN_WITH_IMAGES : request->kind;
    codec_value(codec, stored);
    request->kind = stored == REQUEST_TRAIN_WITH_IMAGES ? REQUEST_TRAIN : stored;
    switch (stored) {
    case REQUEST_CREATE:
        break;
    case REQUEST_MAKE_SAMPLER:
        codec_value(codec, request->inflight);
        break;
    case REQUEST_TRAIN:
    case REQUEST_TRAIN_WITH_IMAGES:
        return train_request_codec(codec, &request->training, stored == REQUEST_TRAIN_WITH_IMAGES);
    case REQUEST_UNCHECKED_STEP:
    case REQUEST_ADAMW_STEP:
    case REQUEST_STEP:
        return step_codec(codec, request->kind == REQUEST_STEP, &request->step);
    case REQUEST_SAVE:
        codec_value(codec, request->save.kind);
        codec_text(codec, &request->save.name);
        codec_value(codec, request->save.overwrite);
        codec_value(codec, request->save.lifetime);
        codec_text(codec, &request->save.metadata);
        codec_text(codec, &request->save.recipients);
        break;
    case REQUEST_LOAD:
        codec_text(codec, &request->load.path);
        codec_value(codec, request->load.optimizer);
        break;
    case REQUEST_REFUSED:
        return error_codec(codec, &request->refusal);
    }
    return codec_require(codec, request->kind <= REQUEST_STEP);
}

static void logprob_table_codec(struct codec *codec, struct logprob_table *table)
{
    codec_value(codec, table->rows);
    codec_value(codec, table->width);
    codec_array(codec, table->tokens, (size_t)table->rows * (size_t)table->width);
    codec_array(codec, table->logprobs, (size_t)table->rows * (size_t)table->width);
}

static void target_table_codec(struct codec *codec, struct target_table *table)
{
    codec_value(codec, table->rows);
    codec_value(codec, table->width);
    codec_value(codec, table->sparse);
    codec_value(codec, table->count);
    codec_array(codec, table->row_starts, (size_t)table->rows + 1);
    codec_array(codec, table->columns, (size_t)table->count);
    codec_array(codec, table->tokens, (size_t)table->count);
    codec_array(codec, table->logprobs, (size_t)table->count);
}

static void penalties_codec(struct codec *codec, struct penalties *penalties)
{
    codec_value(codec, penalties->repetition);
    codec_value(codec, penalties->presence);
    codec_value(codec, penalties->frequency);
    codec_value(codec, penalties->bias_count);
    codec_array(codec, penalties->biases, (size_t)penalties->bias_count);
}

static void reasoning_budget_codec(struct codec *codec, struct reasoning_budget *budget)
{
    codec_value(codec, budget->tokens);
    codec_value(codec, budget->opening);
    codec_value(codec, budget->closing_count);
    codec_array(codec, budget->closing, (size_t)budget->closing_count);
}

bool sampling_params_codec(struct codec *codec, struct sampling_params *sampling)
{
    codec_value(codec, sampling->prompt_length);
    codec_array(codec, sampling->prompt, (size_t)sampling->prompt_length);
    struct table earlier = {0};
    images_codec(codec, &sampling->images, &earlier);
    table_free(&earlier);
    codec_value(codec, sampling->completion_count);
    codec_value(codec, sampling->max_tokens);
    codec_value(codec, sampling->temperature);
    codec_value(codec, sampling->top_p);
    codec_value(codec, sampling->top_k);
    codec_value(codec, sampling->seed);
    codec_value(codec, sampling->min_p);
    penalties_codec(codec, &sampling->penalties);
    reasoning_budget_codec(codec, &sampling->reasoning_budget);
    codec_value(codec, sampling->stops_at_end_token);
    codec_value(codec, sampling->stop_token_count);
    codec_array(codec, sampling->stop_tokens, (size_t)sampling->stop_token_count);
    codec_list(codec, sampling->stop_strings, sampling->stop_string_count);
    for (int i = 0; i < sampling->stop_string_count; i++)
        codec_text(codec, &sampling->stop_strings[i]);
    codec_value(codec, sampling->first_scored);
    codec_value(codec, sampling->scores_prompt);
    codec_value(codec, sampling->prompt_top);
    codec_value(codec, sampling->completion_top);
    codec_value(codec, sampling->alternatives);
    target_table_codec(codec, &sampling->targets);
    codec_value(codec, sampling->records);
    return !codec->failed;
}

static void train_result_codec(struct codec *codec, struct train_result *trained)
{
    codec_value(codec, trained->datum_count);
    codec_array(codec, trained->shapes, (size_t)trained->datum_count);
    codec_value(codec, trained->logprob_count);
    codec_array(codec, trained->logprobs, trained->logprob_count);
    codec_value(codec, trained->metrics.sum);
    codec_value(codec, trained->metrics.has_gap);
    codec_value(codec, trained->metrics.mean_gap);
    codec_value(codec, trained->metrics.max_gap);
}

static void sample_result_codec(struct codec *codec, struct sample_result *sampled)
{
    codec_list(codec, sampled->completions, sampled->count);
    for (int i = 0; i < sampled->count; i++) {
        struct completion *completion = &sampled->completions[i];
        codec_value(codec, completion->length);
        codec_value(codec, completion->stopped);
        codec_array(codec, completion->tokens, (size_t)completion->length);
        codec_array(codec, completion->logprobs, (size_t)completion->length);
        logprob_table_codec(codec, &completion->top);
    }
    codec_value(codec, sampled->prompt_length);
    codec_array(codec, sampled->prompt_logprobs, (size_t)sampled->prompt_length);
    logprob_table_codec(codec, &sampled->top);
    logprob_table_codec(codec, &sampled->alternatives);
    target_table_codec(codec, &sampled->targets);
    codec_value(codec, sampled->cached_tokens);
}

bool result_codec(struct codec *codec, struct result *result)
{
    codec_value(codec, result->kind);
    switch (result->kind) {
    case RESULT_FAILED:
        return error_codec(codec, &result->error);
    case RESULT_READY:
    case RESULT_SAVED:
        codec_text(codec, &result->run);
        codec_text(codec, &result->path);
        break;
    case RESULT_TRAINED:
        train_result_codec(codec, &result->trained);
        break;
    case RESULT_STEPPED:
        codec_value(codec, result->gradient_norm);
        break;
    case RESULT_SAMPLER_MADE:
        codec_text(codec, &result->sampler);
        break;
    case RESULT_SAMPLED:
        sample_result_codec(codec, &result->sampled);
        break;
    }
    return codec_require(codec, result->kind <= RESULT_SAMPLED);
}
