/* Runs, and the numbered requests that they take. */
#include "api/codec/training.h"

#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/secret.h"
#include "base/text.h"

#define LONGEST_LIFETIME ((int64_t)100 * 365 * 24 * 3600)

static bool read_optimizer(const json_t *body, const char *key, struct error *err)
{
    const char *type = json_string_value(json_member(json_member(body, key), "type"));
    return !json_member(body, key) || text_equal(type, "adamw") ||
           fail(err, ERROR_USER, "the optimizer %.40s is not supported: this server has adamw",
                type ? type : "without a type");
}

static bool read_load(const json_t *body, struct load *load, struct error *err)
{
    return field_require(body, "path", err) && field_text(body, "path", &load->path, err) &&
           field_flag(body, "optimizer", &load->optimizer, err);
}

static bool create_run(struct exchange *exchange, struct run_request *request, struct error *err)
{
    const json_t *body = exchange->json;
    struct future_id future;
    request->session = exchange_text(exchange, "session_id", err);
    return request->session && field_require(body, "model_seq_id", err) &&
           field_bits(body, "model_seq_id", &request->seq_id, err) &&
           field_text(body, "base_model", &request->base_model, err) &&
           field_dump_object(body, "user_metadata", &exchange->arena, &request->metadata, err) &&
           exchange_resources(exchange, &request->resources, err) && read_optimizer(body, "optimizer_config", err) &&
           engine_create_run(exchange->engine, exchange->tenant, request, &future, err) &&
           exchange_respond_future(exchange, &future, err);
}

bool route_read_lora(const json_t *body, struct lora_config *lora, struct error *err)
{
    json_t *given = NULL;
    *lora = (struct lora_config){0, true, true, true};
    return field_require(body, "lora_config", err) && field_object(body, "lora_config", &given, err) &&
           field_int(given, "rank", 1, LORA_MAX_RANK, &lora->rank, err) &&
           field_flag(given, "train_attn", &lora->train_attention, err) &&
           field_flag(given, "train_mlp", &lora->train_mlp, err) &&
           field_flag(given, "train_unembed", &lora->train_unembed, err);
}

bool route_read_ttl(const json_t *body, int64_t *lifetime, struct error *err)
{
    return field_integer(body, "ttl_seconds", 1, LONGEST_LIFETIME, lifetime, err);
}

bool route_create_model(struct exchange *exchange, struct error *err)
{
    struct run_request request = {.seed = secret_number()};
    return field_require(exchange->json, "base_model", err) && route_read_lora(exchange->json, &request.lora, err) &&
           field_bits(json_member(exchange->json, "lora_config"), "seed", &request.seed, err) &&
           create_run(exchange, &request, err);
}

bool route_get_info(struct exchange *exchange, struct error *err)
{
    const struct served_model *model;
    const char *id = exchange_text(exchange, "model_id", err);
    struct run_record run;
    if (!id || !engine_describe_run(exchange->engine, exchange->tenant, id, &run, &model, err))
        return false;
    json_t *data = json_pack("{ss ss ss}", "model_name", run.base_model, "tokenizer_id", model->tokenizer, "arch",
                             model->config.family);
    return exchange_respond(exchange, 200,
                            json_pack("{ss so sb si ss}", "model_id", run.id, "model_data", data, "is_lora", true,
                                      "lora_rank", run.lora.rank, "model_name", run.base_model),
                            err);
}

bool route_weights_info(struct exchange *exchange, struct error *err)
{
    const char *path = exchange_text(exchange, "tinker_path", err);
    struct run_record run;
    return path && engine_describe_checkpoint(exchange->engine, exchange->tenant, path, &run, err) &&
           exchange_respond(exchange, 200,
                            json_pack("{ss sb si sb sb sb}", "base_model", run.base_model, "is_lora", true, "lora_rank",
                                      run.lora.rank, "train_attn", run.lora.train_attention, "train_mlp",
                                      run.lora.train_mlp, "train_unembed", run.lora.train_unembed),
                            err);
}

static bool submit(struct exchange *exchange, const char *run, int64_t seq_id, struct request *request,
                   struct error *err)
{
    struct future_id future;
    return engine_submit(exchange->engine, exchange->tenant, run, seq_id, request, &future, err) &&
           exchange_respond_future(exchange, &future, err);
}

static bool submit_training(struct exchange *exchange, bool forward_only, struct error *err)
{
    struct training_body body;
    return (exchange->is_protobuf ? training_decode(&exchange->body, &exchange->arena, &body, err)
                                  : training_decode_json(exchange->json, forward_only, &exchange->arena, &body, err)) &&
           submit(exchange, body.run, body.seq_id, &body.request, err);
}

bool route_forward_backward(struct exchange *exchange, struct error *err)
{
    return submit_training(exchange, false, err);
}

bool route_forward(struct exchange *exchange, struct error *err)
{
    return (!exchange->is_protobuf || fail(err, ERROR_USER, "in protobuf, ask forward_backward for forward_only")) &&
           submit_training(exchange, true, err);
}

/* Once the run and the number are known, bad input fails the future and not the submission, so that the number is used.
 */
static bool submit_json(struct exchange *exchange, bool (*read)(struct exchange *, struct request *, struct error *),
                        struct error *err)
{
    const char *run = exchange_text(exchange, "model_id", err);
    int64_t seq_id = 0;
    if (!run || !field_integer(exchange->json, "seq_id", 0, INT64_MAX, &seq_id, err))
        return false;
    struct request request = {0};
    if (!read(exchange, &request, err))
        request = (struct request){REQUEST_REFUSED, .refusal = *err};
    return submit(exchange, run, seq_id, &request, err);
}

static bool read_step(struct exchange *exchange, struct request *request, struct error *err)
{
    *request = (struct request){REQUEST_STEP, .adam = adam_defaults};
    struct adam_settings *adam = &request->adam;
    json_t *given = NULL;
    if (!read_optimizer(exchange->json, "optimizer_params", err) ||
        !field_require(exchange->json, "adam_params", err) || !field_object(exchange->json, "adam_params", &given, err))
        return false;
    const struct {
        const char *key;
        double *value;
    } settings[] = {
        {"learning_rate", &adam->learning_rate},
        {"beta1", &adam->beta1},
        {"beta2", &adam->beta2},
        {"eps", &adam->epsilon},
        {"weight_decay", &adam->weight_decay},
        {"grad_clip_norm", &adam->clip_norm},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        /* The SDK sends NaN and infinity as null, which must not pass for a wish to have the default. */
        if (json_is_null(json_object_get(given, settings[i].key)))
            return fail(err, ERROR_USER, "%s must be a finite number", settings[i].key);
        if (!field_number(given, settings[i].key, settings[i].value, err))
            return false;
    }
    return true;
}

bool route_optim_step(struct exchange *exchange, struct error *err)
{
    return submit_json(exchange, read_step, err);
}

static bool read_save(struct exchange *exchange, struct request *request, struct error *err)
{
    struct save *save = &request->save;
    request->kind = REQUEST_SAVE;
    save->name = exchange_text(exchange, "path", err);
    return save->name && field_flag(exchange->json, "overwrite", &save->overwrite, err) &&
           route_read_ttl(exchange->json, &save->lifetime, err) &&
           field_dump_object(exchange->json, "user_metadata", &exchange->arena, &save->metadata, err);
}

bool route_save_weights(struct exchange *exchange, struct error *err)
{
    return submit_json(exchange, read_save, err);
}

static bool read_sampler_save(struct exchange *exchange, struct request *request, struct error *err)
{
    const char *kind = "snapshot";
    if (!field_text(exchange->json, "kind", &kind, err))
        return false;
    bool inflight = text_equal(kind, "inflight"), named = json_member(exchange->json, "path");
    if (!text_equal(kind, "snapshot") && (!inflight || named))
        return fail(err, ERROR_USER,
                    "the sampler kind \"%.40s\" is not supported: it may be snapshot or, without a name, inflight",
                    kind);
    *request = named ? (struct request){.save.kind = CHECKPOINT_SAMPLER}
                     : (struct request){REQUEST_PUBLISH, .inflight = inflight};
    return !named || read_save(exchange, request, err);
}

bool route_save_for_sampler(struct exchange *exchange, struct error *err)
{
    return submit_json(exchange, read_sampler_save, err);
}

static bool read_external_save(struct exchange *exchange, struct request *request, struct error *err)
{
    const json_t *list = json_member(exchange->json, "age_encryption_recipients");
    char *recipients = arena_new(&exchange->arena, AGE_RECIPIENTS_SIZE, 1, err);
    if (list && (json_array_size(list) == 0 || json_array_size(list) > AGE_MAX_RECIPIENTS))
        return fail(err, ERROR_USER, "age_encryption_recipients must be a list of 1 to %d keys", AGE_MAX_RECIPIENTS);
    for (size_t i = 0; recipients && i < json_array_size(list); i++) {
        const char *recipient = json_string_value(json_array_get(list, i));
        if (!age_check_recipient(recipient ? recipient : "", err))
            return false;
        text_append(recipients, AGE_RECIPIENTS_SIZE, "%s ", recipient);
    }
    request->save = (struct save){CHECKPOINT_EXTERNAL, .recipients = recipients};
    return recipients && read_save(exchange, request, err);
}

bool route_save_external(struct exchange *exchange, struct error *err)
{
    return submit_json(exchange, read_external_save, err);
}

static bool read_load_request(struct exchange *exchange, struct request *request, struct error *err)
{
    request->kind = REQUEST_LOAD;
    return read_load(exchange->json, &request->load, err);
}

/* With a model_id it loads into that run, and without one it makes a new run. */
bool route_load_weights(struct exchange *exchange, struct error *err)
{
    if (json_member(exchange->json, "model_id"))
        return submit_json(exchange, read_load_request, err);
    struct run_request request = {0};
    return read_load(exchange->json, &request.from, err) && create_run(exchange, &request, err);
}
