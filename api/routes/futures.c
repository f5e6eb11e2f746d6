/* Long polls. The statuses are chosen by what the SDK does on each: see docs/api.md. */
#include "api/codec/results.h"
#include "api/routes/routes.h"

#define HOLD_SECONDS 30       /* the SDK gives up on a poll after 45 */
#define PAUSED_HOLD_SECONDS 2 /* so that the user soon sees why */

static bool respond_result(struct exchange *exchange, struct buffer *bytes, struct error *err)
{
    struct result result = {0};
    struct codec reader = codec_reader(bytes, &exchange->arena, err);
    if (!result_codec(&reader, &result))
        result = (struct result){RESULT_FAILED, .error = *err};
    if (!result_is_protobuf(&result) || !exchange->accepts_protobuf)
        return exchange_respond(exchange, 200, result_to_json(&result), err);
    if (!result_to_protobuf(&result, &exchange->arena, &exchange->response, err))
        return false;
    exchange->status = 200;
    exchange->content_type = PROTOBUF_TYPE;
    return true;
}

static bool poll_future(struct exchange *exchange, const char *id, struct error *err)
{
    if (exchange->has_disk && !engine_recall(exchange->engine, exchange->tenant, id, err))
        return false;
    struct future_status status;
    struct buffer bytes = {0};
    bool ok = futures_poll(engine_futures(exchange->engine), id, exchange->tenant, &status, &bytes, err) &&
              (status.state != FUTURE_FINISHED || respond_result(exchange, &bytes, err));
    buffer_free(&bytes);
    if (!ok || status.state == FUTURE_FINISHED)
        return ok;

    if (status.state == FUTURE_UNKNOWN) {
        exchange->wants_disk = future_entry(id) && !exchange->has_disk;
        return exchange->wants_disk ||
               exchange_respond_detail(exchange, 410,
                                       "this result has expired, or was a sample that a restart cut short", err);
    }
    struct error reason;
    bool paused = engine_is_paused(exchange->engine, status.run, &reason);
    if (exchange->has_waited || exchange->has_disk)
        return exchange_respond(exchange, 408,
                                json_pack("{ss ss ss ss*}", "type", "try_again", "request_id", id, "queue_state",
                                          paused ? "paused_capacity" : "active", "queue_state_reason",
                                          paused ? reason.message : NULL),
                                err);
    exchange->awaited = id;
    exchange->patience = paused || status.is_young ? PAUSED_HOLD_SECONDS : HOLD_SECONDS;
    return true;
}

bool route_retrieve_future(struct exchange *exchange, struct error *err)
{
    const char *id = exchange_text(exchange, "request_id", err);
    if (id && poll_future(exchange, id, err))
        return true;
    /* After a 5xx the SDK polls again without a pause. After a 429 it backs off. */
    return err->kind == ERROR_SERVER && exchange_respond_detail(exchange, 429, err->message, err);
}

bool route_cancel_future(struct exchange *exchange, struct error *err)
{
    const char *id = exchange_text(exchange, "request_id", err);
    if (id)
        engine_cancel(exchange->engine, exchange->tenant, id);
    return id && route_nothing(exchange, err);
}
