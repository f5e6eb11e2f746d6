#include "api/http.h"

#include "api/intake.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define CONNECTION_THREADS 2U
#define IDLE_SECONDS 300U
#define SMALL_BODY (64 * KIB)
#define BODIES_IN_MEMORY (128 * MIB) /* of larger ones; further senders wait */

/* An exchange, and what carries it. */
struct transaction {
    struct waiter waiter; /* first, so that a waiter is its transaction */
    struct http *http;
    struct MHD_Connection *connection;
    const struct route *route;
    bool has_begun, is_complete; /* its body */
    size_t reserved;
    json_t *json;
    size_t downloaded; /* of the response, which then holds the latest part of the download */
    STAILQ_ENTRY(transaction) link;
    struct exchange exchange;
};
STAILQ_HEAD(transactions, transaction);

/* A thread that may wait for the disk. Submissions have one to themselves, which also keeps them in order. */
struct lane {
    struct http *http;
    struct transactions queue;
    struct thread thread;
};
enum { LANE_DISK, LANE_SLOW, LANES };

struct http {
    struct service service;
    struct MHD_Daemon *daemon;
    bool tls;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct lane lanes[LANES];
    struct transactions held; /* until there is room for their bodies */
    size_t reserved;
    int suspended;
    bool closing;
};

static void run_handler(struct transaction *transaction)
{
    struct exchange *exchange = &transaction->exchange;
    struct error err;
    bool ok = transaction->is_complete ||
              intake_finish(exchange, transaction->connection, transaction->route, &transaction->json, &err);
    transaction->is_complete = true;
    exchange->json = transaction->json;
    engine_enter(exchange->engine);
    if (!ok || !transaction->route->handle(exchange, &err))
        exchange_respond_error(exchange, &err);
    engine_leave(exchange->engine);
}

/* With the lock held. Fails once the server is closing, because libmicrohttpd cannot stop with a connection suspended.
 */
static bool suspend(struct transaction *transaction, struct transactions *queue)
{
    struct http *http = transaction->http;
    if (http->closing)
        return false;
    MHD_suspend_connection(transaction->connection);
    http->suspended++;
    if (queue)
        STAILQ_INSERT_TAIL(queue, transaction, link);
    return true;
}

static void resume(struct waiter *waiter)
{
    struct transaction *transaction = (struct transaction *)waiter;
    struct http *http = transaction->http;
    MHD_resume_connection(transaction->connection);
    pthread_mutex_lock(&http->lock);
    if (--http->suspended == 0 && http->closing)
        pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
}

/* It ends only when no connection is suspended any more, for whatever reason. */
static void *serve_lane(void *argument)
{
    struct lane *lane = argument;
    struct http *http = lane->http;
    pthread_mutex_lock(&http->lock);
    while (!http->closing || http->suspended > 0) {
        struct transaction *transaction = STAILQ_FIRST(&lane->queue);
        if (!transaction) {
            pthread_cond_wait(&http->changed, &http->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&lane->queue, link);
        pthread_mutex_unlock(&http->lock);
        transaction->exchange.has_disk = true;
        run_handler(transaction);
        resume(&transaction->waiter);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
    return NULL;
}

static ssize_t read_download(void *context, uint64_t position, char *out, size_t room)
{
    (void)position;
    struct transaction *transaction = context;
    struct buffer *part = &transaction->exchange.response;
    struct stream *download = transaction->exchange.download;
    while (transaction->downloaded == part->size) {
        struct error err;
        transaction->downloaded = part->size = 0;
        if (!download->more(download, part, &err)) {
            log_error("a download was cut short: %s", err.message);
            return MHD_CONTENT_READER_END_WITH_ERROR;
        }
    }
    size_t size = MIN(room, part->size - transaction->downloaded);
    memcpy(out, part->data + transaction->downloaded, size);
    transaction->downloaded += size;
    return (ssize_t)size;
}

static enum MHD_Result send_response(struct transaction *transaction)
{
    const struct exchange *exchange = &transaction->exchange;
    struct MHD_Response *response =
        exchange->download
            ? MHD_create_response_from_callback(exchange->download->size, 256 * KIB, read_download, transaction, NULL)
            : MHD_create_response_from_buffer(exchange->response.size, exchange->response.data, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, exchange->content_type);
    if (exchange->location)
        MHD_add_response_header(response, MHD_HTTP_HEADER_LOCATION, exchange->location);
    if (exchange->status >= 500)
        MHD_add_response_header(response, "x-should-retry", "false"); /* so that the user sees the cause soon */
    enum MHD_Result result = MHD_queue_response(transaction->connection, exchange->status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result advance(struct transaction *transaction)
{
    struct exchange *exchange = &transaction->exchange;
    struct http *http = transaction->http;
    if (!exchange->status && !exchange->wants_disk)
        run_handler(transaction);
    if (exchange->status)
        return send_response(transaction);
    bool for_disk = exchange->wants_disk;
    pthread_mutex_lock(&http->lock);
    bool open =
        suspend(transaction,
                for_disk ? &http->lanes[transaction->route->flags & ROUTE_SLOW ? LANE_SLOW : LANE_DISK].queue : NULL);
    if (for_disk)
        pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
    if (open && !for_disk) {
        exchange->has_waited = true;
        futures_await(engine_futures(exchange->engine), exchange->awaited, exchange->patience, &transaction->waiter);
    }
    return open ? MHD_YES : MHD_NO;
}

/* A large body is read no further than its first part until there is room for it. */
static bool reserve_room(struct transaction *transaction)
{
    struct http *http = transaction->http;
    size_t size = intake_expected_size(&transaction->exchange, transaction->connection);
    transaction->has_begun = true;
    if (size <= SMALL_BODY)
        return true;
    pthread_mutex_lock(&http->lock);
    bool fits = STAILQ_EMPTY(&http->held) && http->reserved + size <= BODIES_IN_MEMORY,
         open = fits || suspend(transaction, &http->held);
    transaction->reserved = open ? size : 0;
    http->reserved += fits ? size : 0;
    pthread_mutex_unlock(&http->lock);
    return open;
}

static void release_room(struct http *http, size_t size)
{
    pthread_mutex_lock(&http->lock);
    http->reserved -= size;
    for (struct transaction *next; (next = STAILQ_FIRST(&http->held)) &&
                                   (http->closing || http->reserved + next->reserved <= BODIES_IN_MEMORY);) {
        STAILQ_REMOVE_HEAD(&http->held, link);
        http->reserved += next->reserved;
        pthread_mutex_unlock(&http->lock);
        resume(&next->waiter);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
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
        transaction->route = intake_admit(&transaction->exchange, connection, method, url, http->tls);
        return MHD_YES;
    }
    if (*size == 0)
        return advance(transaction);
    intake_add(&transaction->exchange, data, *size);
    *size = 0;
    return transaction->has_begun || reserve_room(transaction) ? MHD_YES : MHD_NO;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)context, (void)connection, (void)why;
    struct transaction *transaction = *state;
    if (!transaction)
        return;
    struct exchange *exchange = &transaction->exchange;
    if (exchange->upload)
        atomic_file_discard(exchange->upload);
    stream_destroy(exchange->download);
    json_decref(transaction->json);
    buffer_free(&exchange->body);
    buffer_free(&exchange->response);
    arena_free(&exchange->arena);
    if (transaction->reserved > 0)
        release_room(transaction->http, transaction->reserved);
    free(transaction);
    *state = NULL;
}

static bool start_daemon(struct http *http, struct listener *listener, struct error *err)
{
    struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_CERT, 0, listener->certificate.data},
                                   {MHD_OPTION_HTTPS_MEM_KEY, 0, listener->private_key.data},
                                   {MHD_OPTION_END}};
    http->daemon = MHD_start_daemon(
        MHD_USE_EPOLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME | (http->tls ? MHD_USE_TLS : 0), 0, NULL, NULL,
        on_request, http, MHD_OPTION_LISTEN_SOCKET, listener->socket, MHD_OPTION_THREAD_POOL_SIZE, CONNECTION_THREADS,
        MHD_OPTION_CONNECTION_LIMIT, listener_raise_connection_limit(), MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, MHD_OPTION_ARRAY, http->tls ? tls : tls + 2, MHD_OPTION_END);
    listener->socket = -1;
    return http->daemon ||
           (http->tls ? fail(err, ERROR_USER, LISTENER_TLS_ADVICE) : fail_errno(err, "cannot start the HTTP server"));
}

struct http *http_start(struct listener *listener, const struct service *service, struct error *err)
{
    struct http *http = memory_new(1, sizeof *http, err);
    if (!http)
        return NULL;
    *http = (struct http){.service = *service,
                          .tls = listener->certificate.data,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .held = STAILQ_HEAD_INITIALIZER(http->held)};
    bool ok = true;
    for (struct lane *lane = http->lanes; ok && lane < http->lanes + LANES; lane++) {
        *lane = (struct lane){http, STAILQ_HEAD_INITIALIZER(lane->queue)};
        ok = thread_start(&lane->thread, "disk", serve_lane, lane, err);
    }
    if (ok && start_daemon(http, listener, err))
        return http;
    http_stop(http);
    return NULL;
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    pthread_mutex_lock(&http->lock);
    http->closing = true;
    pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
    release_room(http, 0);
    futures_release_waiters(engine_futures(http->service.engine));
    for (int i = 0; i < LANES; i++)
        thread_join(&http->lanes[i].thread);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    free(http);
}
