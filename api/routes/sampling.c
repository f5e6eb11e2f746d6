/* Samplers and samples. */
#include "api/codec/sampling.h"

#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"

bool route_create_sampler(struct exchange *exchange, struct error *err)
{
    const json_t *body = exchange->json;
    struct sampler_request request = {.session = exchange_text(exchange, "session_id", err)};
    if (!request.session || !field_require(body, "sampling_session_seq_id", err) ||
        !field_bits(body, "sampling_session_seq_id", &request.seq_id, err) ||
        !field_text(body, "base_model", &request.base_model, err) ||
        !field_text(body, "model_path", &request.path, err))
        return false;
    if (!request.base_model && !request.path)
        return fail(err, ERROR_USER, "give base_model or model_path");
    char id[ID_SIZE];
    return engine_create_sampler(exchange->engine, exchange->tenant, &request, id, err) &&
           exchange_respond(exchange, 200, json_pack("{ss}", "sampling_session_id", id), err);
}

bool route_get_sampler(struct exchange *exchange, struct error *err)
{
    struct sampler_record sampler;
    return engine_describe_sampler(exchange->engine, exchange->tenant, exchange->parameters[0], &sampler, err) &&
           exchange_respond(exchange, 200,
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

bool route_sample(struct exchange *exchange, struct error *err)
{
    const json_t *body = exchange->json;
    struct sample_request request = {.has_seq_id = json_member(body, "seq_id"), .sampling.sample_count = 1};
    if (!field_text(body, "sampling_session_id", &request.sampler, err) ||
        !field_text(body, "base_model", &request.base_model, err) || !field_bits(body, "seq_id", &request.seq_id, err))
        return false;
    if (!request.sampler && (!request.base_model || json_member(body, "model_path")))
        return fail(err, ERROR_USER,
                    "give base_model, or a sampling_session_id: for a model_path, call create_sampling_session first");

    struct error refusal;
    if (!field_int(body, "num_samples", 1, SAMPLING_MAX_SAMPLES, &request.sampling.sample_count, &refusal) ||
        !sampling_decode(body, &exchange->arena, &request.sampling, &refusal))
        request.refusal = &refusal;
    struct future_id future;
    return engine_sample(exchange->engine, exchange->tenant, &request, &future, err) &&
           exchange_respond(exchange, 200,
                            json_pack("{ss so}", "request_id", future.text, "sample_sequence_ids",
                                      sequence_ids(&future, request.sampling.sample_count)),
                            err);
}
