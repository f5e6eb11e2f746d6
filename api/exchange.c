#include "api/exchange.h"

#include "api/codec/fields.h"
#include "base/json.h"

bool exchange_respond(struct exchange *exchange, unsigned status, json_t *json, struct error *err)
{
    char *text = json ? json_dumps(json, JSON_COMPACT) : NULL;
    json_decref(json);
    if (!text)
        return fail(err, ERROR_SERVER, "out of memory: cannot make the response");
    buffer_free(&exchange->response);
    exchange->response = (struct buffer){(uint8_t *)text, strlen(text), strlen(text)};
    exchange->status = status;
    exchange->content_type = JSON_TYPE;
    return true;
}

bool exchange_respond_detail(struct exchange *exchange, unsigned status, const char *detail, struct error *err)
{
    return exchange_respond(exchange, status, json_pack("{ss}", "detail", detail), err);
}

bool exchange_respond_future(struct exchange *exchange, const struct future_id *future, struct error *err)
{
    return exchange_respond(exchange, 200, json_pack("{ss}", "request_id", future->text), err);
}

const char *exchange_text(const struct exchange *exchange, const char *key, struct error *err)
{
    const char *text = NULL;
    return field_require(exchange->json, key, err) && field_text(exchange->json, key, &text, err) ? text : NULL;
}

bool exchange_resources(struct exchange *exchange, const char **out, struct error *err)
{
    const json_t *metadata = json_member(exchange->json, "user_metadata");
    *out = json_string_value(json_member(metadata, "resources"));
    return (*out || field_dump(metadata, "resources", &exchange->arena, out, err)) && engine_check_resources(*out, err);
}

void exchange_respond_error(struct exchange *exchange, const struct error *error)
{
    static const unsigned statuses[] = {
        [ERROR_USER] = 400, [ERROR_NOT_FOUND] = 404, [ERROR_SERVER] = 503, [ERROR_BUSY] = 429};
    struct error ignored;
    if (!exchange_respond_detail(exchange, statuses[error->kind], error->message, &ignored))
        exchange->status = 503;
}
