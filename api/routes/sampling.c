/* The routes that create samplers and request samples. The HTTP API calls a sampler a "sampling session". */
#include "api/codec/sampling.h"

#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"

bool route_create_sampler(struct http_request *request, struct error *err)
{
    const json_t *body = request->json;
    struct create_sampler_request new_sampler = {.session = http_required_text(request, "session_id", err)};
    if (!new_sampler.session || !field_require(body, "sampling_session_seq_id", err) ||
        !field_uint64_wrapping(body, "sampling_session_seq_id", &new_sampler.seq_id, err) ||
        !field_text(body, "base_model", &new_sampler.base_model, err) ||
        !field_text(body, "model_path", &new_sampler.path, err))
        return false;
    if (!new_sampler.base_model && !new_sampler.path)
        return fail(err, ERROR_USER, "give base_model or model_path");
    char id[ID_SIZE];
    return engine_create_sampler(request->engine, request->tenant, &new_sampler, id, err) &&
           http_respond_json(request, 200, json_pack("{ss}", "sampling_session_id", id), err);
}

bool route_get_sampler(struct http_request *request, struct error *err)
{
    struct sampler_record sampler;
    return engine_describe_sampler(request->engine, request->tenant, request->path_parameters[0], &sampler, err) &&
           http_respond_json(request, 200,
                             json_pack("{ss ss ss?}", "sampler_id", sampler.id, "base_model", sampler.base_model,
                                       "model_path", sampler.path[0] ? sampler.path : NULL),
                             err);
}

static json_t *sequence_ids(const struct future_id *future, int count)
{
    json_t *ids = json_array();
    for (int i = 0; i < count; i++)
        json_list_add(&ids, json_sprintf("%s:%d", future->text, i));
    return ids;
}

struct sample_body {
    struct sample_request sample;
    struct error refusal;
};

bool route_parse_sample(struct http_request *request, struct error *err)
{
    const json_t *body = request->json;
    struct sample_body *parsed = request->parsed = arena_new(&request->body_arena, 1, sizeof *parsed, err);
    if (!parsed)
        return false;
    struct sample_request *sample = &parsed->sample;
    *sample = (struct sample_request){.has_seq_id = json_member(body, "seq_id"), .sampling.completion_count = 1};
    if (!field_text(body, "sampling_session_id", &sample->sampler, err) ||
        !field_text(body, "base_model", &sample->base_model, err) ||
        !field_uint64_wrapping(body, "seq_id", &sample->seq_id, err))
        return false;
    if (!sample->sampler && (!sample->base_model || json_member(body, "model_path")))
        return fail(err, ERROR_USER,
                    "give base_model, or a sampling_session_id: for a model_path, call create_sampling_session first");
    engine_enter(request->engine);
    const struct served_model *model = engine_sample_model(request->engine, request->tenant, sample, err);
    engine_leave(request->engine);
    if (!model)
        return false;

    /* Bad sampling parameters fail the future, not this HTTP request. */
    if (!field_int(body, "num_samples", 1, SAMPLING_MAX_COMPLETIONS, &sample->sampling.completion_count,
                   &parsed->refusal) ||
        !sampling_parse(body, &model->config, &request->body_arena, &sample->sampling, &parsed->refusal))
        sample->refusal = &parsed->refusal;
    return true;
}

bool route_sample(struct http_request *request, struct error *err)
{
    const struct sample_request *sample = &((const struct sample_body *)request->parsed)->sample;
    struct future_id future;
    return engine_sample(request->engine, request->tenant, sample, &future, err) &&
           http_respond_json(request, 200,
                             json_pack("{ss so}", "request_id", future.text, "sample_sequence_ids",
                                       sequence_ids(&future, sample->sampling.completion_count)),
                             err);
}
