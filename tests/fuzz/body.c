/* Gives a request body to every decoder that a client can reach. A valid training request then goes through the
 * journal's codec, the planner and the packer. */
#include "api/chat/request.h"
#include "api/codec/catalog_json.h"
#include "api/codec/fields.h"
#include "api/codec/sampling.h"
#include "api/codec/training.h"
#include "base/age.h"
#include "engine/resources/bundle.h"
#include "model/train/micro_batch_plan.h"
#include "model/train/packing.h"
#include "tests/fuzz/fuzz.h"

static const struct model_config config = {
    .vocab_size = 300,
    .context_length = 640,
    .vision = {.layers = 1, .patch_size = 16, .merge = 2, .min_pixels = 4096, .max_pixels = 65536, .image_token = 299},
};

/* Stands in for the engine, which fills these in from a datum's spans and records. */
static void add_summaries(struct datum *datum, struct arena *arena)
{
    struct error err;
    bool *sampled = arena_new(arena, (size_t)datum->length, sizeof *sampled, &err);
    for (int target = 0; sampled && target < datum->length; target++) {
        sampled[target] = true;
        datum->summary_count += datum->inputs[INPUT_ADVANTAGES][target] != 0;
    }
    datum->sampled = sampled;
    datum->summaries = arena_new(arena, (size_t)datum->summary_count, SUMMARY_CELLS * sizeof(struct cell), &err);
    if (!datum->sampled || !datum->summaries)
        abort();
}

static void follow_training(struct training_body *body, struct arena *arena)
{
    training_read(body, &config, arena);
    struct request *request = &body->request;
    struct error err;
    struct buffer bytes = {0};
    struct request again = {0};
    struct codec writer = codec_writer(&bytes, &err), reader = codec_reader(&bytes, arena, &err);
    if (request->kind != REQUEST_TRAIN || !train_request_check(&request->training, &config, &err))
        return;
    for (int i = 0; loss_uses_records(&request->training.loss) && i < request->training.datum_count; i++)
        add_summaries(&request->training.datums[i], arena);
    struct micro_batch_plan plan;
    struct packed_batch packed;
    if (!request_codec(&writer, request) || !request_codec(&reader, &again) ||
        !micro_batch_plan_make(again.training.datums, again.training.datum_count,
                               &(struct micro_batch_limits){64, 3, 0}, arena, &plan, &err) ||
        !packing_make(&(struct train_input){&(struct adapter){.trainable = true}, &again.training}, 1, arena, &packed,
                      &err))
        abort();
    buffer_free(&bytes);
}

static void parse_for_chat(const json_t *json, struct arena *arena)
{
    chat_parser *const parsers[] = {openai_parse_chat_completion, openai_parse_completion, anthropic_parse_message};
    for (size_t i = 0; json && i < COUNT_OF(parsers); i++) {
        struct chat_request request = {0};
        struct error err;
        (void)parsers[i](json, arena, &request, &err);
        chat_request_free(&request);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct buffer bytes = {(uint8_t *)data, size};
    struct arena arena = {0};
    struct error err;
    struct training_body body;
    if (training_parse(&bytes, &arena, &body, &err))
        follow_training(&body, &arena);

    size_t memory;
    json_t *json = fields_parse(&bytes, 0, MIB, &memory, &err);
    struct sampling_params sampling = {.completion_count = 1};
    const char *text = "";
    if (json && training_parse_json(json, false, &arena, &body, &err))
        follow_training(&body, &arena);
    if (json && sampling_parse(json, &config, &arena, &sampling, &err))
        (void)sampling_params_resolve(&sampling, &config, &err);
    parse_for_chat(json, &arena);
    (void)catalog_json_parse_search(json, &arena, &(struct catalog_search){.kind = -1}, &err);
    if (field_text(json, "text", &text, &err) && !age_check_recipient(text, &err))
        (void)bundle_parse(&(struct bundle){0}, text, &err);
    json_decref(json);
    arena_free(&arena);
    return 0;
}
