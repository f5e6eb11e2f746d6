/* The routes that poll and cancel futures. A poll of a pending future is a long poll: its response is delayed until the
 * future finishes or a timeout passes. Each HTTP status is chosen for how the SDK reacts to it: see docs/api.md. */
#include "api/codec/results.h"
#include "api/refusals.h"
#include "api/routes/routes.h"
#include "base/text.h"

#include <math.h>

#define LONG_POLL_SECONDS 30 /* the SDK gives up on a poll after 45 seconds */
#define SHORT_POLL_SECONDS 2 /* for a run that is or may be paused, so that its user soon sees the reason */

static void release_future(void *future)
{
    futures_release(future);
}

/* Responds with a stream. One that ends after its first part is sent as an ordinary response. */
static bool respond_stream(struct http_request *request, struct stream *stream, const char *type, struct error *err)
{
    bool ok = stream->more(stream, &request->response, err);
    if (!ok || stream->ended)
        stream_destroy(stream);
    else
        request->download = stream;
    request->status = 200;
    request->content_type = type;
    return ok;
}

/* Responds with the result of a finished future, and releases the future once the response no longer needs it. */
static bool respond_result(struct http_request *request, struct future_status *status, struct error *err)
{
    struct result result = {0};
    struct arena arena = {0};
    struct codec reader = codec_reader(&status->result, &arena, err);
    if (!result_codec(&reader, &result)) {
        result = (struct result){RESULT_FAILED, .error = *err};
        refusals_note(request, err);
    }
    bool as_protobuf = request->accepts_protobuf;
    struct stream *stream = result_has_arrays(&result)
                                ? result_to_stream(&result, &arena, as_protobuf, release_future, status->future, err)
                                : NULL;
    if (stream)
        return respond_stream(request, stream, as_protobuf ? PROTOBUF_TYPE : JSON_TYPE, err);
    bool ok = !result_has_arrays(&result) && http_respond_json(request, 200, result_to_json(&result), err);
    arena_free(&arena);
    futures_release(status->future);
    return ok;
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
    struct future_status status;
    if (!futures_poll(engine_futures(request->engine), id, request->tenant, &status, err) ||
        (status.state == FUTURE_UNKNOWN && attempt == POLL_FROM_JOURNAL &&
         !engine_recall_result(request->engine, request->tenant, id, &status, err)))
        return false;
    if (status.state == FUTURE_FINISHED) {
        if (status.is_first_read && future_entry_number(id))
            engine_note_sent(request->engine, status.run, future_entry_number(id), status.result.size);
        return respond_result(request, &status, err);
    }
    if (status.state == FUTURE_UNKNOWN && text_starts_with(id, UNSTORED_PREFIX)) {
        struct result failure = {
            RESULT_FAILED,
            .error = {ERROR_SERVER,
                      "the request could not be stored, and was not carried out: the server's log says why"}};
        return http_respond_json(request, 200, result_to_json(&failure), err);
    }
    if (status.state == FUTURE_UNKNOWN) {
        if (future_entry_number(id) && attempt != POLL_FROM_JOURNAL)
            return http_continue_on_io_thread(request, poll_from_journal);
        /* After a 410 the SDK sends a sample again, and fails any other request. */
        const char *detail = "this result has expired, or was a sample that a restart or a timeout cut short";
        return future_entry_number(id) ? http_refuse(request, 410, detail, err)
                                       : http_respond_detail(request, 410, detail, err);
    }
    struct error reason;
    bool paused = engine_is_paused(request->engine, status.run, &reason);
    double max_seconds = engine_note_poll(request->engine, request->tenant, id); /* also when the wait ends */
    if (attempt == POLL_FIRST) {
        double seconds = paused || status.is_first_poll ? SHORT_POLL_SECONDS : LONG_POLL_SECONDS;
        return http_await_future(request, id, fmin(seconds, max_seconds), poll_after_wait);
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
