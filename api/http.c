#include "api/http.h"

#include "api/receive.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define CONNECTION_THREADS 2U
#define IDLE_SECONDS 300U
#define MAX_UNCOUNTED_BODY_SIZE (64 * KIB)
#define BODY_MEMORY_BUDGET (128 * MIB) /* of larger ones; further senders wait */

/* A request, and the connection that carries it. */
struct request_context {
    struct waiter waiter; /* first, so that a waiter is its context */
    struct http *http;
    struct MHD_Connection *connection;
    const struct route *route;
    bool has_begun, is_complete; /* its body */
    size_t reserved;
    json_t *json;
    size_t downloaded; /* of the response, which then holds the latest part of the download */
    STAILQ_ENTRY(request_context) link;
    struct http_request request;
};
STAILQ_HEAD(request_queue, request_context);

/* A thread that may wait for the disk. Submissions have one to themselves, which also keeps them in order. */
struct io_thread {
    struct http *http;
    struct request_queue queue;
    struct thread thread;
};
enum { IO_SUBMIT, IO_SLOW, IO_THREADS };

struct http {
    struct service service;
    struct MHD_Daemon *daemon;
    bool tls;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct io_thread io_threads[IO_THREADS];
    struct request_queue memory_queue; /* until there is room for their bodies */
    size_t reserved;
    int suspended;
    bool stopping;
};

static void run_handler(struct request_context *context)
{
    struct http_request *request = &context->request;
    struct error err;
    bool ok =
        context->is_complete || receive_body_end(request, context->connection, context->route, &context->json, &err);
    context->is_complete = true;
    request->json = context->json;
    engine_enter(request->engine);
    if (!ok || !context->route->handle(request, &err))
        http_respond_error(request, &err);
    engine_leave(request->engine);
}

/* With the lock held. Fails once the server is closing, because libmicrohttpd cannot stop with a connection suspended.
 */
static bool suspend(struct request_context *context, struct request_queue *queue)
{
    struct http *http = context->http;
    if (http->stopping)
        return false;
    MHD_suspend_connection(context->connection);
    http->suspended++;
    if (queue)
        STAILQ_INSERT_TAIL(queue, context, link);
    return true;
}

static void resume(struct waiter *waiter)
{
    struct request_context *context = (struct request_context *)waiter;
    struct http *http = context->http;
    MHD_resume_connection(context->connection);
    pthread_mutex_lock(&http->lock);
    if (--http->suspended == 0 && http->stopping)
        pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
}

/* It ends only when no connection is suspended any more, for whatever reason. */
static void *run_io_thread(void *argument)
{
    struct io_thread *io = argument;
    struct http *http = io->http;
    pthread_mutex_lock(&http->lock);
    while (!http->stopping || http->suspended > 0) {
        struct request_context *context = STAILQ_FIRST(&io->queue);
        if (!context) {
            pthread_cond_wait(&http->changed, &http->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&io->queue, link);
        pthread_mutex_unlock(&http->lock);
        context->request.has_disk = true;
        run_handler(context);
        resume(&context->waiter);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
    return NULL;
}

static ssize_t read_download(void *closure, uint64_t position, char *out, size_t room)
{
    (void)position;
    struct request_context *context = closure;
    struct buffer *part = &context->request.response;
    struct stream *download = context->request.download;
    while (context->downloaded == part->size) {
        struct error err;
        context->downloaded = part->size = 0;
        if (!download->more(download, part, &err)) {
            log_error("a download was cut short: %s", err.message);
            return MHD_CONTENT_READER_END_WITH_ERROR;
        }
    }
    size_t size = MIN(room, part->size - context->downloaded);
    memcpy(out, part->data + context->downloaded, size);
    context->downloaded += size;
    return (ssize_t)size;
}

static enum MHD_Result send_response(struct request_context *context)
{
    const struct http_request *request = &context->request;
    struct MHD_Response *response =
        request->download
            ? MHD_create_response_from_callback(request->download->size, 256 * KIB, read_download, context, NULL)
            : MHD_create_response_from_buffer(request->response.size, request->response.data, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, request->content_type);
    if (request->location)
        MHD_add_response_header(response, MHD_HTTP_HEADER_LOCATION, request->location);
    if (request->status >= 500)
        MHD_add_response_header(response, "x-should-retry", "false"); /* so that the user sees the cause soon */
    enum MHD_Result result = MHD_queue_response(context->connection, request->status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result advance(struct request_context *context)
{
    struct http_request *request = &context->request;
    struct http *http = context->http;
    if (!request->status && !request->wants_disk)
        run_handler(context);
    if (request->status)
        return send_response(context);
    bool for_disk = request->wants_disk;
    pthread_mutex_lock(&http->lock);
    bool open =
        suspend(context,
                for_disk ? &http->io_threads[context->route->flags & ROUTE_IO_SLOW ? IO_SLOW : IO_SUBMIT].queue : NULL);
    if (for_disk)
        pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
    if (open && !for_disk) {
        request->has_waited = true;
        futures_await(engine_futures(request->engine), request->awaited, request->await_seconds, &context->waiter);
    }
    return open ? MHD_YES : MHD_NO;
}

/* A large body is read no further than its first part until there is room for it. */
static bool reserve_body_memory(struct request_context *context)
{
    struct http *http = context->http;
    size_t size = receive_body_memory(&context->request, context->connection);
    context->has_begun = true;
    if (size <= MAX_UNCOUNTED_BODY_SIZE)
        return true;
    pthread_mutex_lock(&http->lock);
    bool fits = STAILQ_EMPTY(&http->memory_queue) && http->reserved + size <= BODY_MEMORY_BUDGET,
         open = fits || suspend(context, &http->memory_queue);
    context->reserved = open ? size : 0;
    http->reserved += fits ? size : 0;
    pthread_mutex_unlock(&http->lock);
    return open;
}

static void release_body_memory(struct http *http, size_t size)
{
    pthread_mutex_lock(&http->lock);
    http->reserved -= size;
    for (struct request_context *next; (next = STAILQ_FIRST(&http->memory_queue)) &&
                                       (http->stopping || http->reserved + next->reserved <= BODY_MEMORY_BUDGET);) {
        STAILQ_REMOVE_HEAD(&http->memory_queue, link);
        http->reserved += next->reserved;
        pthread_mutex_unlock(&http->lock);
        resume(&next->waiter);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
}

static enum MHD_Result on_request(void *closure, struct MHD_Connection *connection, const char *url, const char *method,
                                  const char *version, const char *data, size_t *size, void **state)
{
    (void)version;
    struct http *http = closure;
    struct request_context *context = *state;
    if (!context) {
        struct error ignored;
        *state = context = memory_new(1, sizeof *context, &ignored);
        if (!context)
            return MHD_NO;
        *context = (struct request_context){.waiter.wake = resume,
                                            .http = http,
                                            .connection = connection,
                                            .request = {&http->service, http->service.engine}};
        context->route = receive_headers(&context->request, connection, method, url, http->tls);
        return MHD_YES;
    }
    if (*size == 0)
        return advance(context);
    receive_body_part(&context->request, data, *size);
    *size = 0;
    return context->has_begun || reserve_body_memory(context) ? MHD_YES : MHD_NO;
}

static void on_completed(void *closure, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)closure, (void)connection, (void)why;
    struct request_context *context = *state;
    if (!context)
        return;
    struct http_request *request = &context->request;
    if (request->upload)
        atomic_file_discard(request->upload);
    stream_destroy(request->download);
    json_decref(context->json);
    buffer_free(&request->body);
    buffer_free(&request->response);
    arena_free(&request->arena);
    if (context->reserved > 0)
        release_body_memory(context->http, context->reserved);
    free(context);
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
                          .memory_queue = STAILQ_HEAD_INITIALIZER(http->memory_queue)};
    bool ok = true;
    for (struct io_thread *io = http->io_threads; ok && io < http->io_threads + IO_THREADS; io++) {
        *io = (struct io_thread){http, STAILQ_HEAD_INITIALIZER(io->queue)};
        ok = thread_start(&io->thread, "disk", run_io_thread, io, err);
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
    http->stopping = true;
    pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
    release_body_memory(http, 0);
    futures_release_waiters(engine_futures(http->service.engine));
    for (int i = 0; i < IO_THREADS; i++)
        thread_join(&http->io_threads[i].thread);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    free(http);
}
