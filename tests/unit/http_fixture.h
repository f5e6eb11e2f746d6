/* An HTTP server with the tests' own routes and no engine, and clients that reach it through loopback sockets. Handlers
 * run on the server's threads, where cmocka cannot assert, so they report through their responses. */
#pragma once

#include "api/http.h"
#include "base/clock.h"
#include "tests/unit/unit.h"

#include <stdatomic.h>
#include <string.h>

#define WAIT_SECONDS 20 /* for any one thing to happen */
#define KEY_HEADER "X-API-Key: right\r\n"
#define OTHER_KEY_HEADER "X-API-Key: other\r\n"
#define CHUNKED KEY_HEADER "Transfer-Encoding: chunked\r\n"
#define MAX_CLIENTS 256

extern struct test_server {
    struct http_server *http;
    struct listener listener;
    struct futures *futures;
    struct tenant tenant, other_tenant;
    char folder[32]; /* for uploads */
    int clients[MAX_CLIENTS], client_count;

    atomic_bool disk_ready; /* the routes that stand for slow work block until this is set */
    atomic_int handled;     /* responses that echo their request */
    atomic_int entered;     /* handlers that are running */
    atomic_int streams;     /* downloads that are open */
} server;

/* A test that has a server. Without limits of its own, that server never closes a connection. */
int start_server(void **state);
int stop_server(void **state);
#define SERVED(name) cmocka_unit_test_setup_teardown(name, start_server, stop_server)
#define SERVED_WITHIN(name, ...)                                              \
    cmocka_unit_test_prestate_setup_teardown(name, start_server, stop_server, \
                                             (&(struct connection_limits){__VA_ARGS__}))

/* Finishes the future that all polls wait for. */
void finish_future(void);
int count_all_requests(void);
int count_uploaded_files(void);

#define assert_eventually(condition)                                                    \
    do {                                                                                \
        for (double end = clock_now() + WAIT_SECONDS; !(condition); clock_sleep(0.001)) \
            if (clock_now() > end)                                                      \
                assert_true(condition);                                                 \
    } while (0)
#define await_state(state, count) assert_eventually(http_count_requests(server.http, state) == (count))

/* Clients. Each is an index into server.clients. */

int connect_client(void);
void hang_up(int client);
void send_text(int client, const char *text);
void send_filler(int client, size_t size);
int send_headers(int client, const char *path, const char *headers);

/* These connect, and send the headers of a request whose body has `size` bytes. The first uses KEY_HEADER. */
int begin_request(const char *path, size_t size);
int begin_request_as(const char *key_header, const char *path, size_t size);
int post(const char *path, const char *body);

/* Reserves all of the key's memory for large bodies with two that never end, and returns the client of the second. */
int exhaust_memory(void);

struct response {
    int status;
    const char *headers, *body;
    size_t declared_size, size; /* of the body; `size` is smaller if the connection closed early */
};

struct response read_response(int client);

/* Reads a response, and checks its status and that its body contains `text`. */
#define assert_response(client, expected_status, text) \
    do {                                               \
        struct response got = read_response(client);   \
        assert_int_equal(got.status, expected_status); \
        if (!strstr(got.body, text))                   \
            assert_string_equal(got.body, text);       \
    } while (0)
