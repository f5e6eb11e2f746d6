/* The routes that create and describe runs, and those that submit requests to a run: forward, forward_backward,
 * optim_step, saves and loads. A submission carries the run's id and a seq_id, and its response is a future. */
#include "api/codec/training.h"

#include "api/codec/fields.h"
#include "api/codec/optimizers.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/secret.h"
#include "base/text.h"

#define MAX_TTL_SECONDS ((int64_t)100 * 365 * 24 * 3600)

static bool read_load(const json_t *body, struct load_request *load, struct error *err)
{
    return field_require(body, "path", err) && field_text(body, "path", &load->path, err) &&
           field_bool(body, "optimizer", &load->optimizer, err) && optimizers_read_config(body, &load->choice, err);
}

/* Reads the fields that create_model and load_weights share into `new_run`, and creates the run. */
static bool create_run(struct http_request *request, struct create_run_request *new_run, struct error *err)
{
    const json_t *body = request->json;
    struct future_id future;
    new_run->session = http_required_text(request, "session_id", err);
    return new_run->session && field_require(body, "model_seq_id", err) &&
           field_uint64_wrapping(body, "model_seq_id", &new_run->seq_id, err) &&
           field_text(body, "base_model", &new_run->base_model, err) &&
           field_dump_object(body, "user_metadata", FIELD_MAX_STORED, &request->arena, &new_run->metadata, err) &&
           http_requested_resources(request, &new_run->resources, err) &&
           engine_create_run(request->engine, request->tenant, new_run, &future, err) &&
           http_respond_future(request, &future, err);
}

bool route_read_lora(const json_t *body, struct lora_config *lora, struct error *err)
{
    json_t *given = NULL;
    *lora = (struct lora_config){0, true, true, true};
    return field_require(body, "lora_config", err) && field_object(body, "lora_config", &given, err) &&
           field_int(given, "rank", 1, LORA_MAX_RANK, &lora->rank, err) &&
           field_bool(given, "train_attn", &lora->train_attention, err) &&
           field_bool(given, "train_mlp", &lora->train_mlp, err) &&
           field_bool(given, "train_unembed", &lora->train_unembed, err);
}

bool route_read_ttl(const json_t *body, int64_t *lifetime, struct error *err)
{
    return field_int64(body, "ttl_seconds", 1, MAX_TTL_SECONDS, lifetime, err);
}

bool route_create_model(struct http_request *request, struct error *err)
{
    struct create_run_request new_run = {.seed = secret_number()};
    struct optimizer_choice choice;
    if (!field_require(request->json, "base_model", err) || !route_read_lora(request->json, &new_run.lora, err) ||
        !field_uint64_wrapping(json_member(request->json, "lora_config"), "seed", &new_run.seed, err) ||
        !optimizers_read_config(request->json, &choice, err))
        return false;
    new_run.lora.optimizer = choice.optimizer;
    return create_run(request, &new_run, err);
}

bool route_get_info(struct http_request *request, struct error *err)
{
    const struct served_model *model;
    const char *id = http_required_text(request, "model_id", err);
    struct run_record run;
    if (!id || !engine_describe_run(request->engine, request->tenant, id, &run, &model, err))
        return false;
    json_t *data =
        json_pack("{ss ss ss}", "model_name", run.base_model, "tokenizer_id", model->tokenizer, "arch", model->family);
    return http_respond_json(request, 200,
                             json_pack("{ss so sb si ss so}", "model_id", run.id, "model_data", data, "is_lora", true,
                                       "lora_rank", run.lora.rank, "model_name", run.base_model, "optimizer_config",
                                       optimizers_config_json(run.lora.optimizer)),
                             err);
}

bool route_weights_info(struct http_request *request, struct error *err)
{
    const char *path = http_required_text(request, "tinker_path", err);
    struct run_record run;
    return path && engine_describe_checkpoint(request->engine, request->tenant, path, &run, err) &&
           http_respond_json(request, 200,
                             json_pack("{ss sb si sb sb sb so}", "base_model", run.base_model, "is_lora", true,
                                       "lora_rank", run.lora.rank, "train_attn", run.lora.train_attention, "train_mlp",
                                       run.lora.train_mlp, "train_unembed", run.lora.train_unembed, "optimizer_config",
                                       optimizers_config_json(run.lora.optimizer)),
                             err);
}

/* Queues a parsed request on the run, and responds with its future. */
static bool submit(struct http_request *request, const char *run, int64_t seq_id, const char *name,
                   struct request *parsed, struct error *err)
{
    struct future_id future;
    request->run = run;
    request->seq_id = seq_id;
    return engine_submit(request->engine, request->tenant, run, seq_id, name, parsed, &future, err) &&
           http_respond_future(request, &future, err);
}

/* Returns the model of a run that is being served, or NULL. */
static const struct served_model *find_model(const struct http_request *request, const char *id)
{
    const struct served_model *model;
    struct run_record run;
    struct error ignored;
    engine_enter(request->engine);
    bool found = engine_describe_run(request->engine, request->tenant, id, &run, &model, &ignored);
    engine_leave(request->engine);
    return found ? model : NULL;
}

/* `forward_only` applies only to a JSON body. A protobuf body has its own forward_only field, and is posted to the
 * forward_backward route whether or not that is set. */
static bool parse_training(struct http_request *request, bool forward_only, struct error *err)
{
    struct arena *arena = &request->body_arena;
    struct training_body *body = request->parsed = arena_new(arena, 1, sizeof *body, err);
    if (!body || !(request->is_protobuf ? training_parse(&request->body, arena, body, err)
                                        : training_parse_json(request->json, forward_only, arena, body, err)))
        return false;
    const struct served_model *model = find_model(request, body->run);
    if (model) /* without one, engine_submit needs no datums to give the right answer */
        training_read(body, &model->config, arena);
    return true;
}

bool route_parse_forward_backward(struct http_request *request, struct error *err)
{
    return parse_training(request, false, err);
}

bool route_parse_forward(struct http_request *request, struct error *err)
{
    return (!request->is_protobuf || fail(err, ERROR_USER, "in protobuf, ask forward_backward for forward_only")) &&
           parse_training(request, true, err);
}

bool route_train(struct http_request *request, struct error *err)
{
    struct training_body *body = request->parsed;
    const char *name = body->forward_only ? "forward" : "forward_backward";
    return submit(request, body->run, body->seq_id, name, &body->request, err);
}

/* Submits the request that `read` parses from the JSON body. Once the run and the seq_id are known, bad input fails
 * the future and not the HTTP request, so that the seq_id is used up and leaves no gap in the run's sequence. */
static bool submit_json(struct http_request *request,
                        bool (*read)(struct http_request *, struct request *, struct error *), struct error *err)
{
    const char *run = http_required_text(request, "model_id", err);
    int64_t seq_id = 0;
    if (!run || !field_int64(request->json, "seq_id", 0, INT64_MAX, &seq_id, err))
        return false;
    struct request parsed = {0};
    if (!read(request, &parsed, err))
        parsed = (struct request){REQUEST_REFUSED, .refusal = *err};
    return submit(request, run, seq_id, route_name(request->route), &parsed, err);
}

static bool read_optim_step(struct http_request *request, struct request *out, struct error *err)
{
    out->kind = REQUEST_STEP;
    return optimizers_read_step(request->json, &out->step, err);
}

bool route_optim_step(struct http_request *request, struct error *err)
{
    return submit_json(request, read_optim_step, err);
}

static bool read_save(struct http_request *request, struct request *out, struct error *err)
{
    struct save_request *save = &out->save;
    out->kind = REQUEST_SAVE;
    save->name = http_required_text(request, "path", err);
    return save->name && field_bool(request->json, "overwrite", &save->overwrite, err) &&
           route_read_ttl(request->json, &save->lifetime, err) &&
           field_dump_object(request->json, "user_metadata", FIELD_MAX_STORED, &request->arena, &save->metadata, err);
}

bool route_save_weights(struct http_request *request, struct error *err)
{
    return submit_json(request, read_save, err);
}

/* With a path, the request saves a sampler checkpoint. Without one, it makes an ephemeral sampler. The SDK's kind
 * "snapshot" is an ordinary sampler, and has nothing to do with a run's snapshot. */
static bool read_sampler_save(struct http_request *request, struct request *out, struct error *err)
{
    const char *kind = "snapshot";
    if (!field_text(request->json, "kind", &kind, err))
        return false;
    bool inflight = text_equal(kind, "inflight"), named = json_member(request->json, "path");
    if (!text_equal(kind, "snapshot") && (!inflight || named))
        return fail(err, ERROR_USER,
                    "the sampler kind \"%.40s\" is not supported: it may be snapshot or, without a name, inflight",
                    kind);
    *out = named ? (struct request){.save.kind = CHECKPOINT_SAMPLER}
                 : (struct request){REQUEST_MAKE_SAMPLER, .inflight = inflight};
    return !named || read_save(request, out, err);
}

bool route_save_for_sampler(struct http_request *request, struct error *err)
{
    return submit_json(request, read_sampler_save, err);
}

static bool read_external_save(struct http_request *request, struct request *out, struct error *err)
{
    const json_t *list = json_member(request->json, "age_encryption_recipients");
    char *recipients = arena_new(&request->arena, AGE_RECIPIENTS_SIZE, 1, err);
    if (list && (json_array_size(list) == 0 || json_array_size(list) > AGE_MAX_RECIPIENTS))
        return fail(err, ERROR_USER, "age_encryption_recipients must be a list of 1 to %d keys", AGE_MAX_RECIPIENTS);
    for (size_t i = 0; recipients && i < json_array_size(list); i++) {
        const char *recipient = json_string_value(json_array_get(list, i));
        if (!age_check_recipient(recipient ? recipient : "", err))
            return false;
        text_append(recipients, AGE_RECIPIENTS_SIZE, "%s ", recipient);
    }
    out->save = (struct save_request){CHECKPOINT_EXTERNAL, .recipients = recipients};
    return recipients && read_save(request, out, err);
}

bool route_save_external(struct http_request *request, struct error *err)
{
    return submit_json(request, read_external_save, err);
}

static bool read_load_request(struct http_request *request, struct request *out, struct error *err)
{
    out->kind = REQUEST_LOAD;
    return read_load(request->json, &out->load, err);
}

/* With a model_id, this loads the checkpoint into that run. Without one, it creates a run from the checkpoint. */
bool route_load_weights(struct http_request *request, struct error *err)
{
    if (json_member(request->json, "model_id"))
        return submit_json(request, read_load_request, err);
    struct create_run_request new_run = {0};
    return read_load(request->json, &new_run.from, err) && create_run(request, &new_run, err);
}
