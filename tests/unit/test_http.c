/* The state machine of api/http.c, driven through a loopback socket. The routes are the test's own, and there is no
 * engine. Handlers run on the server's threads, where cmocka cannot assert, so they report through their responses. */
#include "api/http.h"
#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "tests/unit/unit.h"

#include <dirent.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define WAIT_SECONDS 20 /* for any one thing to happen */
#define TEST_SECONDS 90 /* after this, SIGALRM ends a test that hangs inside the server */
#define KEY_HEADER "X-API-Key: right\r\n"
#define CHUNKED KEY_HEADER "Transfer-Encoding: chunked\r\n"
#define MAX_CLIENTS 16

static struct {
    struct http_server *http;
    struct listener listener;
    struct futures *futures;
    struct tenant tenant;
    char folder[32]; /* for uploads */
    int clients[MAX_CLIENTS], client_count;

    atomic_bool disk_ready; /* handle_disk blocks until this is set */
    atomic_int handled;     /* calls of handle_echo */
    atomic_int entered;     /* handlers that are running */
    atomic_int streams;     /* downloads that are open */
} server;

/* The test's routes. */

/* Responds with the size of the body, the number of its call, and the name of its thread. */
static bool handle_echo(struct http_request *request, struct error *err)
{
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    return http_respond_json(request, 200,
                             json_pack("{sI si ss}", "size", (json_int_t)request->body.size, "call", ++server.handled,
                                       "thread", text_starts_with(thread, "io-") ? thread : "connection"),
                             err);
}

static bool handle_disk(struct http_request *request, struct error *err)
{
    while (!server.disk_ready)
        clock_sleep(0.001);
    return handle_echo(request, err);
}

static bool handle_continue(struct http_request *request, struct error *err)
{
    (void)err;
    return http_continue_on_io_thread(request, handle_disk);
}

static bool handle_defer_and_fail(struct http_request *request, struct error *err)
{
    http_continue_on_io_thread(request, handle_disk);
    error_set(err, ERROR_SERVER, "the handler failed");
    return false;
}

static bool report_future(struct http_request *request, struct error *err)
{
    struct future_status status;
    return futures_poll(server.futures, "future", request->tenant, &status, &request->response, err) &&
           http_respond_detail(request, status.state == FUTURE_FINISHED ? 200 : 408, "polled", err);
}

static bool handle_poll(struct http_request *request, struct error *err)
{
    (void)err;
    return http_await_future(request, "future", strtod(request->path_parameters[0], NULL), report_future);
}

static bool handle_poll_and_continue(struct http_request *request, struct error *err)
{
    (void)err;
    return http_await_future(request, "future", TEST_SECONDS, handle_continue);
}

/* A stream of the alphabet, over and over, that fails once it has produced `fails_at` bytes. */
struct alphabet {
    struct stream stream;
    size_t position, fails_at;
};

static bool more_letters(struct stream *stream, struct buffer *out, struct error *err)
{
    struct alphabet *alphabet = (struct alphabet *)stream;
    if (alphabet->position >= alphabet->fails_at) {
        error_set(err, ERROR_SERVER, "the test's stream fails here on purpose");
        return false;
    }
    size_t size = MIN(300001, stream->size - alphabet->position); /* more than the server sends at once */
    char *letters = buffer_extend(out, size, err);
    for (size_t i = 0; letters && i < size; i++)
        letters[i] = (char)('a' + alphabet->position++ % 26);
    return letters != NULL;
}

static void close_alphabet(struct stream *stream)
{
    (void)stream;
    server.streams--;
}

static bool handle_download(struct http_request *request, struct error *err)
{
    struct alphabet *alphabet = arena_new(&request->arena, 1, sizeof *alphabet, err);
    if (!alphabet)
        return false;
    alphabet->stream = (struct stream){strtoull(request->path_parameters[0], NULL, 10), more_letters, close_alphabet};
    alphabet->fails_at = strtoull(request->path_parameters[1], NULL, 10);
    server.streams++;
    request->download = &alphabet->stream;
    request->content_type = "text/plain";
    request->status = 200;
    return true;
}

static bool begin_upload(struct http_request *request, struct error *err)
{
    char path[PATH_MAX];
    struct atomic_file *file = arena_new(&request->arena, 1, sizeof *file, err);
    if (!file || !file_path(path, err, "%s/upload", server.folder) || !atomic_file_open(file, path, 0600, err))
        return false;
    request->upload = file;
    return true;
}

static bool handle_upload(struct http_request *request, struct error *err)
{
    struct atomic_file *file = request->upload;
    request->upload = NULL;
    return atomic_file_commit(file, err) && handle_echo(request, err);
}

static const struct route test_routes[] = {
    {"POST", "/json", handle_echo},
    {"POST", "/raw", handle_echo, ROUTE_RAW_BODY},
    {"POST", "/large", handle_echo, ROUTE_RAW_BODY | ROUTE_LARGE_BODY},
    {"POST", "/admin", handle_echo, ROUTE_ADMIN},
    {"POST", "/submit", handle_disk, ROUTE_IO_SUBMIT},
    {"POST", "/slow", handle_echo, ROUTE_IO_SLOW},
    {"POST", "/continue", handle_continue},
    {"POST", "/defer_and_fail", handle_defer_and_fail},
    {"POST", "/poll/*", handle_poll},
    {"POST", "/poll_and_continue", handle_poll_and_continue},
    {"POST", "/download/*/*", handle_download, ROUTE_IO_SLOW},
    {"POST", "/upload", handle_upload, ROUTE_IO_SLOW, begin_upload},
    {0},
};

/* The server. */

static struct tenant *authenticate(struct engine *engine, const char *key)
{
    (void)engine;
    return text_equal(key, "right") ? &server.tenant : NULL;
}

static void enter(struct engine *engine)
{
    (void)engine;
    server.entered++;
}

static void leave(struct engine *engine)
{
    (void)engine;
    server.entered--;
}

static int start_server(void **state)
{
    alarm(TEST_SECONDS);
    memset(&server, 0, sizeof server);
    text_copy(server.folder, sizeof server.folder, "/tmp/tinkerd-unit-XXXXXX");
    assert_non_null(mkdtemp(server.folder));
    bool added;
    server.futures = futures_create(&unit_error);
    assert_ok(server.futures && futures_add(server.futures, "future", &server.tenant, "", &added, &unit_error));
    assert_ok(listener_open(&server.listener, "127.0.0.1", 0, &unit_error));
    struct http_backend backend = {test_routes, server.futures, authenticate, enter, leave};
    server.http = http_start_with_backend(&server.listener, &(struct service){0}, &backend, &unit_error);
    assert_ok(server.http != NULL);
    return unit_begin(state);
}

static int stop_server(void **state)
{
    server.disk_ready = true;
    http_stop(server.http);
    for (int i = 0; i < server.client_count; i++)
        if (server.clients[i] >= 0)
            close(server.clients[i]);
    listener_close(&server.listener);
    futures_destroy(server.futures);
    file_remove_tree(server.folder);
    alarm(0);
    return unit_end(state) != 0 || server.entered != 0 || server.streams != 0;
}

static void finish_future(void)
{
    futures_fail(server.futures, "future", &(struct error){ERROR_USER, "any result will do"});
}

#define assert_eventually(condition)                                                    \
    do {                                                                                \
        for (double end = clock_now() + WAIT_SECONDS; !(condition); clock_sleep(0.001)) \
            if (clock_now() > end)                                                      \
                assert_true(condition);                                                 \
    } while (0)
#define await_state(state, count) assert_eventually(http_count_requests(server.http, state) == (count))

static int count_all_requests(void)
{
    int count = 0;
    for (enum http_state state = 0; state < HTTP_STATES; state++)
        count += http_count_requests(server.http, state);
    return count;
}

static int count_uploaded_files(void)
{
    int count = 0;
    DIR *folder = opendir(server.folder);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        count += entry->d_type != DT_DIR;
    if (folder)
        closedir(folder);
    return count;
}

/* Clients. Each is an index into server.clients. */

static int connect_client(void)
{
    assert_true(server.client_count < MAX_CLIENTS);
    int descriptor = server.clients[server.client_count++] = socket(AF_INET, SOCK_STREAM, 0);
    struct timeval limit = {WAIT_SECONDS};
    struct sockaddr_in address = {AF_INET, htons((uint16_t)server.listener.port), {htonl(INADDR_LOOPBACK)}};
    assert_int_equal(setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit), 0);
    assert_int_equal(setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit), 0);
    assert_int_equal(connect(descriptor, (struct sockaddr *)&address, sizeof address), 0);
    return server.client_count - 1;
}

static void hang_up(int client)
{
    close(server.clients[client]);
    server.clients[client] = -1;
}

static void send_text(int client, const char *text)
{
    assert_int_equal(send(server.clients[client], text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

static void send_filler(int client, size_t size)
{
    send_text(client, memset(unit_new(size + 1, 1), 'x', size));
}

static int send_headers(int client, const char *path, const char *headers)
{
    char text[512];
    text_format(text, sizeof text, "POST %s HTTP/1.1\r\nHost: test\r\n%s\r\n", path, headers);
    send_text(client, text);
    return client;
}

/* Connects, and sends the headers of a request whose body has `size` bytes. */
static int begin_request(const char *path, size_t size)
{
    char headers[128];
    text_format(headers, sizeof headers, KEY_HEADER "Content-Length: %zu\r\n", size);
    return send_headers(connect_client(), path, headers);
}

static int post(const char *path, const char *body)
{
    int client = begin_request(path, strlen(body));
    send_text(client, body);
    return client;
}

struct response {
    int status;
    const char *headers, *body;
    size_t declared_size, size; /* of the body; `size` is smaller if the connection closed early */
};

static struct response read_response(int client)
{
    char *headers = unit_new(KIB, 1);
    for (size_t i = 0; i < KIB - 1 && !text_ends_with(headers, "\r\n\r\n"); i++)
        assert_int_equal(recv(server.clients[client], headers + i, 1, 0), 1);
    const char *length = strstr(headers, "Content-Length:");
    size_t declared_size = length ? strtoull(length + strlen("Content-Length:"), NULL, 10) : 0;
    char *body = unit_new(declared_size + 1, 1);
    ssize_t size = recv(server.clients[client], body, declared_size, MSG_WAITALL);
    int status = (int)strtol(headers + strlen("HTTP/1.1"), NULL, 10);
    return (struct response){status, headers, body, declared_size, (size_t)MAX(size, 0)};
}

/* Reads a response, and checks its status and that its body contains `text`. */
#define assert_response(client, expected_status, text) \
    do {                                               \
        struct response got = read_response(client);   \
        assert_int_equal(got.status, expected_status); \
        if (!strstr(got.body, text))                   \
            assert_string_equal(got.body, text);       \
    } while (0)

/* Reserves the whole memory budget with two bodies that never end, and returns the client of the second. */
static int exhaust_memory(void)
{
    send_text(begin_request("/large", 64 * MIB), "x");
    int client = begin_request("/large", 64 * MIB);
    send_text(client, "x");
    await_state(HTTP_READING_BODY, 2);
    return client;
}

/* The tests. */

TEST(an_http_thread_answers_requests_with_and_without_a_body_on_one_connection)
{
    int client = post("/json", "");
    assert_response(client, 200, "\"size\":0,\"call\":1,\"thread\":\"connection\"");

    send_headers(client, "/json", KEY_HEADER "Content-Length: 7\r\n");
    await_state(HTTP_EXPECTING_BODY, 1);
    send_text(client, "{\"a\"");
    await_state(HTTP_READING_BODY, 1);
    send_text(client, ":1}");
    assert_response(client, 200, "\"size\":7,\"call\":2,\"thread\":\"connection\"");
    assert_eventually(count_all_requests() == 0);
}

TEST(a_body_that_is_not_json_is_refused_without_calling_the_handler)
{
    assert_response(post("/json", "{"), 400, "not a JSON object");
    assert_response(post("/submit", "{"), 400, "not a JSON object");
    assert_int_equal(server.handled, 0);
}

TEST(a_request_that_its_headers_rule_out_is_answered_after_its_whole_body)
{
    static const struct {
        const char *path, *headers;
        int status;
        const char *reason;
    } refusals[] = {
        {"/large", "X-API-Key: wrong\r\nContent-Length: 2000000\r\n", 401, "API key"},
        {"/admin", KEY_HEADER "Content-Length: 2000000\r\n", 403, "administrator"},
        {"/nowhere", KEY_HEADER "Content-Length: 2000000\r\n", 404, "not supported"},
        {"/submit", KEY_HEADER "Content-Length: 2000000\r\n", 400, "larger than"},
    };
    exhaust_memory(); /* a body that is discarded needs none */
    int client = connect_client();
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        send_filler(send_headers(client, refusals[i].path, refusals[i].headers), 1999999);
        await_state(HTTP_DISCARDING_BODY, 1);
        assert_int_equal(recv(server.clients[client], &(char){0}, 1, MSG_DONTWAIT), -1);
        send_filler(client, 1);
        assert_response(client, refusals[i].status, refusals[i].reason);
    }
    assert_int_equal(server.handled, 0);
}

TEST(a_chunked_body_that_outgrows_its_limit_is_discarded_from_there_on)
{
    int client = send_headers(connect_client(), "/raw", CHUNKED);
    send_text(client, "200000\r\n");
    send_filler(client, MIB);
    await_state(HTTP_READING_BODY, 1);
    send_filler(client, MIB);
    await_state(HTTP_DISCARDING_BODY, 1);
    send_text(client, "\r\n0\r\n\r\n");
    assert_response(client, 400, "larger than");
    assert_int_equal(server.handled, 0);
}

TEST(a_large_body_waits_for_memory_and_a_small_one_does_not)
{
    int holder = exhaust_memory(), large = begin_request("/large", MIB);
    send_filler(large, 10);
    await_state(HTTP_WAITING_FOR_MEMORY, 1);
    int small = begin_request("/large", 64 * KIB);
    send_filler(small, 64 * KIB);
    assert_response(small, 200, "\"size\":65536,");
    await_state(HTTP_WAITING_FOR_MEMORY, 1);

    hang_up(holder);
    await_state(HTTP_WAITING_FOR_MEMORY, 0);
    send_filler(large, MIB - 10);
    assert_response(large, 200, "\"size\":1048576,");
}

TEST(a_body_that_would_fit_does_not_overtake_one_that_waits_for_memory)
{
    int holder = begin_request("/large", 64 * MIB);
    send_text(holder, "x");
    send_text(begin_request("/large", 32 * MIB), "x");
    await_state(HTTP_READING_BODY, 2);
    send_text(begin_request("/large", 64 * MIB), "x");
    await_state(HTTP_WAITING_FOR_MEMORY, 1);
    send_text(begin_request("/large", MIB), "x");
    await_state(HTTP_WAITING_FOR_MEMORY, 2);

    hang_up(holder);
    await_state(HTTP_WAITING_FOR_MEMORY, 0);
    await_state(HTTP_READING_BODY, 3);
}

TEST(chunks_that_arrive_together_all_wait_for_memory_and_none_is_lost)
{
    int holder = exhaust_memory(), client = send_headers(connect_client(), "/raw", CHUNKED);
    send_text(client, "1\r\na\r\n2\r\nbc\r\n3\r\ndef\r\n0\r\n\r\n");
    await_state(HTTP_WAITING_FOR_MEMORY, 1);
    assert_response(post("/raw", ""), 200, "\"call\":1,");
    hang_up(holder);
    assert_response(client, 200, "\"size\":6,\"call\":2,");
}

TEST(submissions_keep_their_order_and_hold_up_no_other_thread)
{
    int first = post("/submit", "{}");
    await_state(HTTP_HANDLING_ON_IO_THREAD, 1);
    int second = post("/submit", "{}");
    await_state(HTTP_HANDLING_ON_IO_THREAD, 2);
    assert_response(post("/json", "{}"), 200, "\"call\":1,\"thread\":\"connection\"");
    assert_response(post("/slow", "{}"), 200, "\"call\":2,\"thread\":\"io-slow\"");

    server.disk_ready = true;
    assert_response(first, 200, "\"call\":3,\"thread\":\"io-submit\"");
    assert_response(second, 200, "\"call\":4,\"thread\":\"io-submit\"");
}

TEST(a_long_poll_is_answered_when_its_future_finishes)
{
    int client = post("/poll/1000", "");
    await_state(HTTP_WAITING_FOR_FUTURE, 1);
    finish_future();
    assert_response(client, 200, "polled");

    /* A future that has already finished wakes the request from within futures_await. */
    assert_response(post("/poll/1000", ""), 200, "polled");
}

TEST(a_long_poll_is_answered_when_it_times_out)
{
    double start = clock_now();
    assert_response(post("/poll/0.2", ""), 408, "polled");
    assert_true(clock_now() - start >= 0.2);
}

TEST(a_long_poll_can_continue_on_an_io_thread)
{
    int client = post("/poll_and_continue", "{}");
    await_state(HTTP_WAITING_FOR_FUTURE, 1);
    finish_future();
    await_state(HTTP_CONTINUING_ON_IO_THREAD, 1);
    server.disk_ready = true;
    assert_response(client, 200, "\"size\":2,\"call\":1,\"thread\":\"io-submit\"");
}

TEST(a_handler_that_fails_is_answered_with_its_error_although_it_deferred)
{
    struct response response = read_response(post("/defer_and_fail", ""));
    assert_int_equal(response.status, 503);
    assert_string_equal(response.body, "{\"detail\":\"the handler failed\"}");
    assert_non_null(strstr(response.headers, "x-should-retry: false"));
}

TEST(a_download_is_streamed_whole)
{
    struct response response = read_response(post("/download/1000000/1000000", ""));
    assert_int_equal(response.size, 1000000);
    for (size_t i = 0; i < response.size; i++)
        assert_int_equal(response.body[i], 'a' + i % 26);
    assert_eventually(server.streams == 0);
}

TEST(a_download_whose_stream_fails_is_cut_short)
{
    struct response response = read_response(post("/download/1000000/1", ""));
    assert_int_equal(response.declared_size, 1000000);
    assert_true(response.size < response.declared_size);
    assert_eventually(server.streams == 0);
}

TEST(an_upload_needs_no_memory_and_leaves_a_file_only_if_it_is_complete)
{
    exhaust_memory();
    int client = begin_request("/upload", MIB);
    send_filler(client, 10);
    await_state(HTTP_READING_BODY, 3);
    assert_int_equal(count_uploaded_files(), 1);
    hang_up(client);
    assert_eventually(count_uploaded_files() == 0);

    client = begin_request("/upload", MIB);
    send_filler(client, MIB);
    assert_response(client, 200, "\"size\":1048576,");
    assert_int_equal(count_uploaded_files(), 1);
}

/* Leaves a request in every state that can last, which is every state but HTTP_NEW. */
static void occupy_every_state(void)
{
    exhaust_memory();
    begin_request("/raw", 10);
    send_text(begin_request("/large", 64 * MIB), "x");
    begin_request("/nowhere", 10);
    post("/submit", "{}");
    post("/poll/1000", "");
    post("/continue", "");
    await_state(HTTP_HANDLING_ON_IO_THREAD, 1);
    post("/download/1000000000/1000000000", ""); /* more than the sockets can buffer */
    await_state(HTTP_RESPONDING, 1);
    for (enum http_state state = HTTP_NEW + 1; state < HTTP_STATES; state++)
        await_state(state, state == HTTP_READING_BODY ? 2 : 1);
}

TEST(a_client_that_hangs_up_in_any_state_leaves_nothing_behind)
{
    occupy_every_state();
    for (int client = server.client_count - 1; client >= 0; client--)
        hang_up(client);

    /* These three are suspended, and so outlive their clients. */
    assert_eventually(count_all_requests() == 3);
    await_state(HTTP_HANDLING_ON_IO_THREAD, 1);
    await_state(HTTP_WAITING_FOR_FUTURE, 1);
    await_state(HTTP_CONTINUING_ON_IO_THREAD, 1);
    server.disk_ready = true;
    finish_future();
    assert_eventually(count_all_requests() == 0);
    assert_int_equal(server.streams, 0);
    exhaust_memory(); /* succeeds only if the whole budget has been returned */
}

/* Lets the disk finish only after http_stop has ended the waits for memory and for futures. */
static void *finish_disk_during_stop(void *http)
{
    while (http_count_requests(http, HTTP_WAITING_FOR_MEMORY) + http_count_requests(http, HTTP_WAITING_FOR_FUTURE) > 0)
        clock_sleep(0.001);
    server.disk_ready = true;
    return NULL;
}

TEST(stopping_finishes_the_io_queues_and_closes_connections_in_every_state)
{
    occupy_every_state();
    int late = post("/poll_and_continue", ""); /* asks to be suspended again once the server is stopping */
    await_state(HTTP_WAITING_FOR_FUTURE, 2);
    struct thread disk = {0};
    assert_ok(thread_start(&disk, "test-disk", finish_disk_during_stop, server.http, &unit_error));
    http_stop(server.http);
    server.http = NULL;
    thread_join(&disk);

    assert_int_equal(server.handled, 2); /* the two that were queued for the I/O thread */
    assert_int_equal(server.streams, 0);
    assert_int_equal(recv(server.clients[late], &(char){0}, 1, 0), 0);
    for (int client = 0; client < server.client_count; client++) {
        double start = clock_now();
        for (char bytes[64 * KIB]; recv(server.clients[client], bytes, sizeof bytes, 0) > 0;)
            continue;
        assert_true(clock_now() - start < WAIT_SECONDS); /* the connection closed, and recv did not time out */
    }
}

#define SERVED(name) cmocka_unit_test_setup_teardown(name, start_server, stop_server)
SUITE(http, SERVED(an_http_thread_answers_requests_with_and_without_a_body_on_one_connection),
      SERVED(a_body_that_is_not_json_is_refused_without_calling_the_handler),
      SERVED(a_request_that_its_headers_rule_out_is_answered_after_its_whole_body),
      SERVED(a_chunked_body_that_outgrows_its_limit_is_discarded_from_there_on),
      SERVED(a_large_body_waits_for_memory_and_a_small_one_does_not),
      SERVED(a_body_that_would_fit_does_not_overtake_one_that_waits_for_memory),
      SERVED(chunks_that_arrive_together_all_wait_for_memory_and_none_is_lost),
      SERVED(submissions_keep_their_order_and_hold_up_no_other_thread),
      SERVED(a_long_poll_is_answered_when_its_future_finishes), SERVED(a_long_poll_is_answered_when_it_times_out),
      SERVED(a_long_poll_can_continue_on_an_io_thread),
      SERVED(a_handler_that_fails_is_answered_with_its_error_although_it_deferred),
      SERVED(a_download_is_streamed_whole), SERVED(a_download_whose_stream_fails_is_cut_short),
      SERVED(an_upload_needs_no_memory_and_leaves_a_file_only_if_it_is_complete),
      SERVED(a_client_that_hangs_up_in_any_state_leaves_nothing_behind),
      SERVED(stopping_finishes_the_io_queues_and_closes_connections_in_every_state))
