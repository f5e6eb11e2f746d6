#include "api/http.h"

#include <microhttpd.h>
#include <stdlib.h>

#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/text.h"
#include "base/thread.h"

#define CONNECTION_THREADS 2U
#define IDLE_SECONDS 300U
#define LARGEST_BODY (64 * MIB)

/* An exchange, and what carries it. */
struct transaction {
    struct waiter waiter; /* first, so that a waiter is its transaction */
    struct http *http;
    struct MHD_Connection *connection;
    const struct route *route;
    json_t *json;
    STAILQ_ENTRY(transaction) link;
    struct exchange exchange;
};

struct http {
    struct service service;
    struct MHD_Daemon *daemon;
    struct thread disk_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, transaction) for_disk;
    int suspended;
    bool closing;
};

static void respond_error(struct exchange *exchange, const struct error *error)
{
    static const unsigned statuses[] = {[ERROR_USER] = 400, [ERROR_NOT_FOUND] = 404, [ERROR_SERVER] = 503};
    struct error ignored;
    if (!exchange_respond_detail(exchange, statuses[error->kind], error->message, &ignored))
        exchange->status = 503;
}

static void run_handler(struct transaction *transaction)
{
    struct exchange *exchange = &transaction->exchange;
    struct error err;
    bool parses = !(transaction->route->flags & ROUTE_RAW);
    if (parses && !transaction->json)
        exchange->json = transaction->json = fields_parse(&exchange->body, &err);
    if ((parses && !transaction->json) || !transaction->route->handle(exchange, &err))
        respond_error(exchange, &err);
}

/* Fails once the server is closing, because libmicrohttpd cannot stop with a connection suspended. */
static bool suspend(struct transaction *transaction, bool for_disk)
{
    struct http *http = transaction->http;
    pthread_mutex_lock(&http->lock);
    bool open = !http->closing;
    if (open) {
        MHD_suspend_connection(transaction->connection);
        http->suspended++;
    }
    if (open && for_disk) {
        STAILQ_INSERT_TAIL(&http->for_disk, transaction, link);
        pthread_cond_signal(&http->changed);
    }
    pthread_mutex_unlock(&http->lock);
    return open;
}

static void resume(struct waiter *waiter)
{
    struct transaction *transaction = (struct transaction *)waiter;
    struct http *http = transaction->http;
    MHD_resume_connection(transaction->connection);
    pthread_mutex_lock(&http->lock);
    if (--http->suspended == 0 && http->closing)
        pthread_cond_signal(&http->changed);
    pthread_mutex_unlock(&http->lock);
}

/* It ends only when no connection is suspended any more, for whatever reason. */
static void *serve_disk(void *argument)
{
    struct http *http = argument;
    pthread_mutex_lock(&http->lock);
    while (!http->closing || http->suspended > 0) {
        struct transaction *transaction = STAILQ_FIRST(&http->for_disk);
        if (!transaction) {
            pthread_cond_wait(&http->changed, &http->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&http->for_disk, link);
        pthread_mutex_unlock(&http->lock);
        transaction->exchange.has_disk = true;
        run_handler(transaction);
        resume(&transaction->waiter);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
    return NULL;
}

static enum MHD_Result send_response(struct transaction *transaction)
{
    const struct exchange *exchange = &transaction->exchange;
    struct MHD_Response *response =
        MHD_create_response_from_buffer(exchange->response.size, exchange->response.data, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, exchange->content_type);
    if (exchange->status >= 500)
        MHD_add_response_header(response, "x-should-retry", "false"); /* so that the user sees the cause soon */
    enum MHD_Result result = MHD_queue_response(transaction->connection, exchange->status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result advance(struct transaction *transaction)
{
    struct exchange *exchange = &transaction->exchange;
    if (!exchange->status && !exchange->wants_disk)
        run_handler(transaction);
    if (exchange->status)
        return send_response(transaction);
    bool for_disk = exchange->wants_disk;
    if (!suspend(transaction, for_disk))
        return MHD_NO;
    if (!for_disk) {
        exchange->has_waited = true;
        futures_await(engine_futures(exchange->engine), exchange->awaited, exchange->patience, &transaction->waiter);
    }
    return MHD_YES;
}

static bool header_mentions(struct MHD_Connection *connection, const char *name, const char *word)
{
    const char *value = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
    return value && strcasestr(value, word);
}

/* A request that is refused here still has its body read and thrown away: a client that is cut off while sending would
 * never see why, and would try again. */
static void admit(struct transaction *transaction, const char *method, const char *url)
{
    struct exchange *exchange = &transaction->exchange;
    const char *key = MHD_lookup_connection_value(transaction->connection, MHD_HEADER_KIND, "X-API-Key");
    const struct route *route = transaction->route = routes_match(method, url, exchange->parameter);
    struct error err;
    if (!(route && route->flags & ROUTE_PUBLIC) && !(key && engine_accepts_key(exchange->engine, key))) {
        if (!exchange_respond_detail(
                exchange, 401, "the API key is missing or wrong: source the env file in the server's state directory",
                &err))
            respond_error(exchange, &err);
    } else if (!route) {
        error_set(&err, ERROR_NOT_FOUND, "%.10s %.200s is not supported by this server", method, url);
        respond_error(exchange, &err);
    } else {
        exchange->wants_disk = route->flags & ROUTE_DISK;
        exchange->is_protobuf = header_mentions(transaction->connection, MHD_HTTP_HEADER_CONTENT_TYPE, PROTOBUF_TYPE);
        exchange->accepts_protobuf = header_mentions(transaction->connection, MHD_HTTP_HEADER_ACCEPT, PROTOBUF_TYPE);
    }
}

static void take_body(struct exchange *exchange, const char *data, size_t size)
{
    struct error err;
    if (exchange->status || (exchange->body.size + size <= LARGEST_BODY
                                 ? buffer_append(&exchange->body, data, size, &err)
                                 : fail(&err, ERROR_USER, "the body is larger than %s", text_size(LARGEST_BODY).text)))
        return;
    respond_error(exchange, &err);
    buffer_free(&exchange->body);
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *url, const char *method,
                                  const char *version, const char *data, size_t *size, void **state)
{
    (void)version;
    struct http *http = context;
    struct transaction *transaction = *state;
    if (!transaction) {
        struct error ignored;
        *state = transaction = memory_new(1, sizeof *transaction, &ignored);
        if (!transaction)
            return MHD_NO;
        *transaction = (struct transaction){.waiter.wake = resume,
                                            .http = http,
                                            .connection = connection,
                                            .exchange = {&http->service, http->service.engine}};
        admit(transaction, method, url);
        return MHD_YES;
    }
    if (*size == 0)
        return advance(transaction);
    take_body(&transaction->exchange, data, *size);
    *size = 0;
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)context, (void)connection, (void)why;
    struct transaction *transaction = *state;
    if (!transaction)
        return;
    json_decref(transaction->json);
    buffer_free(&transaction->exchange.body);
    buffer_free(&transaction->exchange.response);
    arena_free(&transaction->exchange.arena);
    free(transaction);
    *state = NULL;
}

struct http *http_start(struct listener *listener, const struct service *service, struct error *err)
{
    struct http *http = memory_new(1, sizeof *http, err);
    if (!http)
        return NULL;
    *http = (struct http){.service = *service,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .for_disk = STAILQ_HEAD_INITIALIZER(http->for_disk)};
    if (thread_start(&http->disk_thread, "disk", serve_disk, http, err)) {
        http->daemon = MHD_start_daemon(MHD_USE_EPOLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
                                        on_request, http, MHD_OPTION_LISTEN_SOCKET, listener->socket,
                                        MHD_OPTION_THREAD_POOL_SIZE, CONNECTION_THREADS, MHD_OPTION_CONNECTION_LIMIT,
                                        listener_raise_connection_limit(), MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS,
                                        MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, MHD_OPTION_END);
        listener->socket = -1;
        if (http->daemon)
            return http;
        error_set_errno(err, "cannot start the HTTP server");
    }
    http_stop(http);
    return NULL;
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    pthread_mutex_lock(&http->lock);
    http->closing = true;
    pthread_cond_signal(&http->changed);
    pthread_mutex_unlock(&http->lock);
    futures_release_waiters(engine_futures(http->service.engine));
    thread_join(&http->disk_thread);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    free(http);
}
