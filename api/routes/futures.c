/* The routes that poll and cancel futures. A poll of a pending future is a long poll: its response is delayed until the
 * future finishes or a timeout passes. Each HTTP status is chosen for how the SDK reacts to it: see docs/api.md. */
#include "api/codec/results.h"
#include "api/routes/routes.h"

#define LONG_POLL_SECONDS 30 /* the SDK gives up on a poll after 45 seconds */
#define SHORT_POLL_SECONDS 2 /* for a run that is or may be paused, so that its user soon sees the reason */

/* Reads a result from the form in which futures and the journal store it, and responds with it. */
static bool respond_result(struct http_request *request, struct buffer *bytes, struct error *err)
{
    struct result result = {0};
    struct codec reader = codec_reader(bytes, &request->arena, err);
    if (!result_codec(&reader, &result))
        result = (struct result){RESULT_FAILED, .error = *err};
    if (!result_is_protobuf(&result) || !request->accepts_protobuf)
        return http_respond_json(request, 200, result_to_json(&result), err);
    if (!result_to_protobuf(&result, &request->arena, &request->response, err))
        return false;
    request->status = 200;
    request->content_type = PROTOBUF_TYPE;
    return true;
}

/* One poll looks at its future up to three times. */
enum poll_attempt {
    POLL_FIRST,
    POLL_AFTER_WAIT,   /* the future was pending, and has finished or the wait has timed out */
    POLL_FROM_JOURNAL, /* on an I/O thread: the future was not in memory, but the journal may still hold its result */
};
static route_handler poll_after_wait, poll_from_journal;

static bool poll_future(struct http_request *request, const char *id, enum poll_attempt attempt, struct error *err)
{
    if (attempt == POLL_FROM_JOURNAL && !engine_recall_result(request->engine, request->tenant, id, err))
        return false;
    struct future_status status;
    struct buffer bytes = {0};
    bool ok = futures_poll(engine_futures(request->engine), id, request->tenant, &status, &bytes, err) &&
              (status.state != FUTURE_FINISHED || respond_result(request, &bytes, err));
    buffer_free(&bytes);
    if (!ok || status.state == FUTURE_FINISHED)
        return ok;

    if (status.state == FUTURE_UNKNOWN) {
        if (future_entry_number(id) && attempt != POLL_FROM_JOURNAL)
            return http_continue_on_io_thread(request, poll_from_journal);
        return http_respond_detail(request, 410, "this result has expired, or was a sample that a restart cut short",
                                   err);
    }
    struct error reason;
    bool paused = engine_is_paused(request->engine, status.run, &reason);
    if (attempt == POLL_FIRST) {
        double seconds = paused || status.is_first_poll ? SHORT_POLL_SECONDS : LONG_POLL_SECONDS;
        return http_await_future(request, id, seconds, poll_after_wait);
    }
    return http_respond_json(request, 408,
                             json_pack("{ss ss ss ss*}", "type", "try_again", "request_id", id, "queue_state",
                                       paused ? "paused_capacity" : "active", "queue_state_reason",
                                       paused ? reason.message : NULL),
                             err);
}

static bool handle_poll(struct http_request *request, enum poll_attempt attempt, struct error *err)
{
    const char *id = http_required_text(request, "request_id", err);
    if (id && poll_future(request, id, attempt, err))
        return true;
    /* A server error is sent as 429, because the SDK backs off after a 429 but polls again at once after a 5xx. */
    return err->kind == ERROR_SERVER && http_respond_detail(request, 429, err->message, err);
}

bool route_retrieve_future(struct http_request *request, struct error *err)
{
    return handle_poll(request, POLL_FIRST, err);
}

static bool poll_after_wait(struct http_request *request, struct error *err)
{
    return handle_poll(request, POLL_AFTER_WAIT, err);
}

static bool poll_from_journal(struct http_request *request, struct error *err)
{
    return handle_poll(request, POLL_FROM_JOURNAL, err);
}

bool route_cancel_future(struct http_request *request, struct error *err)
{
    const char *id = http_required_text(request, "request_id", err);
    if (id)
        engine_cancel(request->engine, request->tenant, id);
    return id && http_respond_empty(request, err);
}
