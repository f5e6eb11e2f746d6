/* The life of an HTTP request, as a state machine.
 *
 * libmicrohttpd calls on_request many times for one request: when the headers have arrived, with each part of the body,
 * at the end of the body, and again whenever a suspended connection is resumed. The request's state says what the next
 * call means.
 *
 *                NEW ------------------ refused --------------------.
 *                 |                                                 |
 *           EXPECTING_BODY ---- no room ---> WAITING_FOR_MEMORY     |
 *            |    |                               |                 v
 *         no |  READING_BODY <------- room -------'          DISCARDING_BODY
 *       body |    |    '-------- too large, or not stored ------^   |
 *            v    v                                                 |
 *         (end of body) -- I/O route --> HANDLING_ON_IO_THREAD      |
 *                 |                               |                 |
 *         (handler returns) <---------------------'                 |
 *            |    ^    ^                                            |
 *            |    |    '---> WAITING_FOR_FUTURE                     |
 *            |    '--------> CONTINUING_ON_IO_THREAD                |
 *            v                                                      |
 *        RESPONDING <------------------ end of body ----------------'
 *
 * State                    Owner              What happens
 * NEW                      HTTP thread        The route is found and the key is checked.
 * EXPECTING_BODY           HTTP thread        The first part of a large body reserves memory for the whole body.
 * WAITING_FOR_MEMORY       memory_queue       The request that frees enough memory resumes this one.
 * READING_BODY             HTTP thread        Each part is stored. At the end, the body is parsed and the route's
 *                                             handler is called, unless the route names an I/O thread.
 * DISCARDING_BODY          HTTP thread        The response is ready, but the client will not read it until it has sent
 *                                             the whole body. If it were cut off, it would retry and never see why.
 * HANDLING_ON_IO_THREAD    an I/O thread      The body is parsed and the route's handler is called.
 * WAITING_FOR_FUTURE       struct futures     The handler called http_await_future. After the future finishes or the
 *                                             wait times out, the HTTP thread calls the continuation.
 * CONTINUING_ON_IO_THREAD  an I/O thread      The handler called http_continue_on_io_thread. The continuation runs.
 * RESPONDING               HTTP thread        libmicrohttpd sends the response, and pulls a download part by part.
 *
 * Ownership. In the four states that the HTTP thread does not own, the connection is suspended, and libmicrohttpd
 * makes no calls for it. So a call of on_request in one of these states means that the wait is over. The owner hands
 * the request back by calling resume, and must not use it afterwards, because it may be freed at once. Only the
 * HTTP thread changes the state.
 *
 * The end. on_completed frees the request when the response has been sent or the connection has closed, which can
 * happen in any state. A client that hangs up while its connection is suspended is noticed after the resume.
 * libmicrohttpd can also miss a hang-up that arrives together with data. That request then ends after IDLE_SECONDS.
 *
 * Shutdown. libmicrohttpd cannot stop while a connection is suspended. So http_stop ends every wait, lets the I/O
 * threads finish their queues, and from then on closes any connection that would have to be suspended. */
#include "api/http.h"

#include "api/receive.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define HTTP_THREADS 2U
#define IDLE_SECONDS 300U                  /* a connection that is silent for this long is closed */
#define MAX_UNCOUNTED_BODY_SIZE (64 * KIB) /* a body up to this size reserves no memory, and so never waits */
#define BODY_MEMORY_BUDGET (128 * MIB)     /* for all larger bodies together */

/* A request, with what the server keeps about it and handlers do not see. */
struct request_context {
    struct future_waiter waiter; /* must be first: wake_from_future casts a waiter to its context */
    struct http_server *http;
    struct MHD_Connection *connection;
    enum http_state state;
    const struct route *route;
    size_t body_memory;                 /* bytes of the budget that it holds, or is waiting for */
    json_t *json;                       /* the owning reference to request.json */
    size_t download_offset;             /* bytes of a download's current part that have been sent */
    STAILQ_ENTRY(request_context) link; /* in memory_queue or in an I/O thread's queue */
    struct http_request request;
};
STAILQ_HEAD(request_queue, request_context);

/* A thread that runs the handlers that wait for the disk, one at a time, in the order in which their bodies ended. */
struct io_thread {
    struct http_server *http;
    struct request_queue queue;
    struct thread thread;
};
enum { IO_SUBMIT, IO_SLOW, IO_THREADS }; /* see ROUTE_IO_SUBMIT and ROUTE_IO_SLOW */

struct http_server {
    struct service service;
    struct http_backend backend;
    struct MHD_Daemon *daemon;
    bool tls;
    atomic_int request_counts[HTTP_STATES];

    /* The lock guards the fields below it. It is taken under the futures' lock, so no handler may run under it. */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* wakes the I/O threads: a queue has grown, or it may be time to exit */
    struct io_thread io_threads[IO_THREADS];
    struct request_queue memory_queue; /* first come, first served */
    size_t body_memory;                /* bytes of BODY_MEMORY_BUDGET that are reserved */
    int suspended;                     /* connections */
    bool stopping;
};

/* Suspending and resuming. */

static void set_state(struct request_context *context, enum http_state state)
{
    context->http->request_counts[state]++;
    context->http->request_counts[context->state]--;
    context->state = state;
}

/* Suspends the connection and enters `state`. Returns false if the server is stopping. The caller holds the lock. */
static bool suspend(struct request_context *context, enum http_state state)
{
    if (context->http->stopping)
        return false;
    MHD_suspend_connection(context->connection);
    context->http->suspended++;
    set_state(context, state);
    return true;
}

/* Hands a request back to its HTTP thread. Any thread may call this, without the lock. */
static void resume(struct request_context *context)
{
    struct http_server *http = context->http;
    MHD_resume_connection(context->connection);
    pthread_mutex_lock(&http->lock);
    if (--http->suspended == 0 && http->stopping)
        pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
}

/* Calling handlers. */

/* Afterwards the request has either a response or a deferral. */
static void call_handler(struct request_context *context, route_handler *handler)
{
    struct http_request *request = &context->request;
    struct error err;
    request->deferral = (struct http_deferral){DEFER_NONE};
    context->http->backend.enter(request->engine);
    if (!handler(request, &err)) {
        request->deferral.kind = DEFER_NONE;
        http_respond_error(request, &err);
    }
    context->http->backend.leave(request->engine);
}

static void parse_and_handle(struct request_context *context)
{
    struct http_request *request = &context->request;
    struct error err;
    if (!receive_body_end(request, context->connection, context->route, &context->json, &err)) {
        http_respond_error(request, &err);
        return;
    }
    request->json = context->json;
    call_handler(context, context->route->handle);
}

/* The thread exits only when no connection at all is suspended, so http_stop waits for that by joining it. */
static void *run_io_thread(void *argument)
{
    struct io_thread *io = argument;
    struct http_server *http = io->http;
    pthread_mutex_lock(&http->lock);
    while (!http->stopping || http->suspended > 0) {
        struct request_context *context = STAILQ_FIRST(&io->queue);
        if (!context) {
            pthread_cond_wait(&http->changed, &http->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&io->queue, link);
        pthread_mutex_unlock(&http->lock);
        if (context->state == HTTP_HANDLING_ON_IO_THREAD)
            parse_and_handle(context);
        else
            call_handler(context, context->request.deferral.continuation);
        resume(context);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
    return NULL;
}

/* The moves between states. They run on the HTTP thread, and return false to have the connection closed. */

/* libmicrohttpd calls this for the next bytes of a download. request.response holds the stream's current part. */
static ssize_t read_download(void *closure, uint64_t position, char *out, size_t capacity)
{
    (void)position;
    struct request_context *context = closure;
    struct buffer *part = &context->request.response;
    struct stream *download = context->request.download;
    while (context->download_offset == part->size) {
        struct error err;
        context->download_offset = part->size = 0;
        if (!download->more(download, part, &err)) {
            log_error("a download was cut short: %s", err.message);
            return MHD_CONTENT_READER_END_WITH_ERROR;
        }
    }
    size_t size = MIN(capacity, part->size - context->download_offset);
    memcpy(out, part->data + context->download_offset, size);
    context->download_offset += size;
    return (ssize_t)size;
}

static bool send_response(struct request_context *context)
{
    const struct http_request *request = &context->request;
    set_state(context, HTTP_RESPONDING);
    struct MHD_Response *response =
        request->download
            ? MHD_create_response_from_callback(request->download->size, 256 * KIB, read_download, context, NULL)
            : MHD_create_response_from_buffer(request->response.size, request->response.data, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return false;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, request->content_type);
    if (request->location)
        MHD_add_response_header(response, MHD_HTTP_HEADER_LOCATION, request->location);
    /* Otherwise the SDK would retry a 5xx for minutes before it showed its user the cause. */
    if (request->status >= 500)
        MHD_add_response_header(response, "x-should-retry", "false");
    bool ok = MHD_queue_response(context->connection, request->status, response) == MHD_YES;
    MHD_destroy_response(response);
    return ok;
}

static bool hand_to_io_thread(struct request_context *context, enum http_state state)
{
    struct http_server *http = context->http;
    struct io_thread *io = &http->io_threads[context->route->flags & ROUTE_IO_SLOW ? IO_SLOW : IO_SUBMIT];
    pthread_mutex_lock(&http->lock);
    bool ok = suspend(context, state);
    if (ok) {
        STAILQ_INSERT_TAIL(&io->queue, context, link);
        pthread_cond_broadcast(&http->changed);
    }
    pthread_mutex_unlock(&http->lock);
    return ok;
}

static void wake_from_future(struct future_waiter *waiter)
{
    resume((struct request_context *)waiter);
}

/* The connection is suspended first, because futures_await may wake the waiter before it returns. */
static bool wait_for_future(struct request_context *context)
{
    struct http_server *http = context->http;
    const struct http_deferral *deferral = &context->request.deferral;
    pthread_mutex_lock(&http->lock);
    bool ok = suspend(context, HTTP_WAITING_FOR_FUTURE);
    pthread_mutex_unlock(&http->lock);
    if (ok)
        futures_await(http->backend.futures, deferral->future, deferral->seconds, &context->waiter);
    return ok;
}

static bool after_handler(struct request_context *context)
{
    switch (context->request.deferral.kind) {
    case DEFER_NONE:
        return send_response(context);
    case DEFER_TO_IO_THREAD:
        return hand_to_io_thread(context, HTTP_CONTINUING_ON_IO_THREAD);
    case DEFER_UNTIL_FUTURE:
        return wait_for_future(context);
    }
    return false;
}

static bool end_body(struct request_context *context)
{
    if (context->route->flags & (ROUTE_IO_SUBMIT | ROUTE_IO_SLOW))
        return hand_to_io_thread(context, HTTP_HANDLING_ON_IO_THREAD);
    parse_and_handle(context);
    return after_handler(context);
}

/* Stores a part of the body. Setting *size to 0 tells libmicrohttpd that the part has been consumed. */
static bool read_body_part(struct request_context *context, const char *data, size_t *size)
{
    struct error err;
    if (!receive_body_part(&context->request, data, *size, &err)) {
        http_respond_error(&context->request, &err);
        set_state(context, HTTP_DISCARDING_BODY);
    }
    *size = 0;
    return true;
}

/* Reserves memory for the whole body and reads its first part, or waits for memory. A request that waits leaves the
 * part unconsumed, and libmicrohttpd offers it again after the resume. If the part were consumed, libmicrohttpd would
 * go on to deliver the chunks that it has already buffered, although the connection is suspended. */
static bool begin_body(struct request_context *context, const char *data, size_t *size)
{
    struct http_server *http = context->http;
    size_t needed = receive_body_memory(&context->request, context->connection);
    if (needed > MAX_UNCOUNTED_BODY_SIZE) {
        pthread_mutex_lock(&http->lock);
        bool fits = STAILQ_EMPTY(&http->memory_queue) && http->body_memory + needed <= BODY_MEMORY_BUDGET;
        bool waits = !fits && suspend(context, HTTP_WAITING_FOR_MEMORY);
        context->body_memory = fits || waits ? needed : 0;
        if (fits)
            http->body_memory += needed;
        if (waits)
            STAILQ_INSERT_TAIL(&http->memory_queue, context, link);
        pthread_mutex_unlock(&http->lock);
        if (!fits)
            return waits;
    }
    set_state(context, HTTP_READING_BODY);
    return read_body_part(context, data, size);
}

/* Returns memory to the budget, and reserves it for as many waiting requests as then fit, which it resumes. When the
 * server is stopping, it resumes them all. */
static void release_body_memory(struct http_server *http, size_t size)
{
    pthread_mutex_lock(&http->lock);
    http->body_memory -= size;
    while (!STAILQ_EMPTY(&http->memory_queue)) {
        struct request_context *next = STAILQ_FIRST(&http->memory_queue);
        if (!http->stopping && http->body_memory + next->body_memory > BODY_MEMORY_BUDGET)
            break;
        STAILQ_REMOVE_HEAD(&http->memory_queue, link);
        http->body_memory += next->body_memory;
        pthread_mutex_unlock(&http->lock);
        resume(next);
        pthread_mutex_lock(&http->lock);
    }
    pthread_mutex_unlock(&http->lock);
}

/* Takes one step of the state machine. While the body is arriving, *size is that of its next part, or 0 at its end. */
static bool advance(struct request_context *context, const char *method, const char *url, const char *data,
                    size_t *size)
{
    struct http_server *http = context->http;
    struct http_request *request = &context->request;
    switch (context->state) {
    case HTTP_NEW:
        context->route = receive_headers(request, &http->backend, context->connection, method, url, http->tls);
        set_state(context, context->route ? HTTP_EXPECTING_BODY : HTTP_DISCARDING_BODY);
        return true;
    case HTTP_EXPECTING_BODY:
        return *size > 0 ? begin_body(context, data, size) : end_body(context);
    case HTTP_WAITING_FOR_MEMORY:
        set_state(context, HTTP_READING_BODY);
        return read_body_part(context, data, size);
    case HTTP_READING_BODY:
        return *size > 0 ? read_body_part(context, data, size) : end_body(context);
    case HTTP_DISCARDING_BODY:
        if (*size == 0)
            return send_response(context);
        *size = 0;
        return true;
    case HTTP_HANDLING_ON_IO_THREAD:
    case HTTP_CONTINUING_ON_IO_THREAD:
        return after_handler(context);
    case HTTP_WAITING_FOR_FUTURE:
        call_handler(context, request->deferral.continuation);
        return after_handler(context);
    case HTTP_RESPONDING: /* libmicrohttpd calls again only if it is shutting down and has dropped the response */
        break;
    }
    return false;
}

/* libmicrohttpd's callbacks. It keeps *slot for each request, starting with NULL. */

static enum MHD_Result on_request(void *closure, struct MHD_Connection *connection, const char *url, const char *method,
                                  const char *version, const char *data, size_t *size, void **slot)
{
    (void)version;
    struct http_server *http = closure;
    struct request_context *context = *slot;
    if (!context) {
        struct error ignored;
        *slot = context = memory_new(1, sizeof *context, &ignored);
        if (!context)
            return MHD_NO;
        *context = (struct request_context){.waiter.wake = wake_from_future,
                                            .http = http,
                                            .connection = connection,
                                            .state = HTTP_NEW,
                                            .request = {.service = &http->service, .engine = http->service.engine}};
        http->request_counts[HTTP_NEW]++;
    }
    return advance(context, method, url, data, size) ? MHD_YES : MHD_NO;
}

static void on_completed(void *closure, struct MHD_Connection *connection, void **slot,
                         enum MHD_RequestTerminationCode why)
{
    (void)closure, (void)connection, (void)why;
    struct request_context *context = *slot;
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
    if (context->body_memory > 0)
        release_body_memory(context->http, context->body_memory);
    context->http->request_counts[context->state]--;
    free(context);
    *slot = NULL;
}

/* Starting and stopping. */

static bool start_daemon(struct http_server *http, struct listener *listener, struct error *err)
{
    struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_CERT, 0, listener->certificate.data},
                                   {MHD_OPTION_HTTPS_MEM_KEY, 0, listener->private_key.data},
                                   {MHD_OPTION_END}};
    struct MHD_OptionItem no_tls[] = {{MHD_OPTION_END}};
    http->daemon = MHD_start_daemon(
        MHD_USE_EPOLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME | (http->tls ? MHD_USE_TLS : 0), 0, NULL, NULL,
        on_request, http, MHD_OPTION_LISTEN_SOCKET, listener->socket, MHD_OPTION_THREAD_POOL_SIZE, HTTP_THREADS,
        MHD_OPTION_CONNECTION_LIMIT, listener_raise_connection_limit(), MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, MHD_OPTION_ARRAY, http->tls ? tls : no_tls, MHD_OPTION_END);
    listener->socket = -1;
    return http->daemon ||
           (http->tls ? fail(err, ERROR_USER, LISTENER_TLS_ADVICE) : fail_errno(err, "cannot start the HTTP server"));
}

struct http_server *http_start(struct listener *listener, const struct service *service, struct error *err)
{
    struct http_backend backend = {routes, engine_futures(service->engine), tenants_authenticate, engine_enter,
                                   engine_leave};
    return http_start_with_backend(listener, service, &backend, err);
}

struct http_server *http_start_with_backend(struct listener *listener, const struct service *service,
                                            const struct http_backend *backend, struct error *err)
{
    struct http_server *http = memory_new(1, sizeof *http, err);
    if (!http)
        return NULL;
    *http = (struct http_server){.service = *service,
                                 .backend = *backend,
                                 .tls = listener->certificate.data,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER,
                                 .memory_queue = STAILQ_HEAD_INITIALIZER(http->memory_queue)};
    bool ok = true;
    for (int i = 0; ok && i < IO_THREADS; i++) {
        struct io_thread *io = &http->io_threads[i];
        *io = (struct io_thread){http, STAILQ_HEAD_INITIALIZER(io->queue)};
        ok = thread_start(&io->thread, i == IO_SUBMIT ? "io-submit" : "io-slow", run_io_thread, io, err);
    }
    if (ok && start_daemon(http, listener, err))
        return http;
    http_stop(http);
    return NULL;
}

int http_count_requests(struct http_server *http, enum http_state state)
{
    return http->request_counts[state];
}

void http_stop(struct http_server *http)
{
    if (!http)
        return;
    pthread_mutex_lock(&http->lock);
    http->stopping = true;
    pthread_cond_broadcast(&http->changed);
    pthread_mutex_unlock(&http->lock);
    release_body_memory(http, 0);
    futures_release_waiters(http->backend.futures);
    for (int i = 0; i < IO_THREADS; i++)
        thread_join(&http->io_threads[i].thread);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    free(http);
}
