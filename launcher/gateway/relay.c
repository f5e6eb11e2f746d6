#include "launcher/gateway/relay.h"

#include "base/clock.h"
#include "base/memory.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <unistd.h>

#define RUN_SECONDS 0.25   /* how long one call of relay_run lasts */
#define REQUEST_TIMEOUT 60 /* seconds that a client may take to begin its request */

struct endpoint {
    struct connection *connection;
    int socket;
    size_t start, size; /* the part of `bytes` that was read from the socket and is not yet forwarded */
    char bytes[16 * KIB];
};

struct connection {
    LIST_ENTRY(connection) entry;
    enum { HELD, CONNECTING, FORWARDING, CLOSED } state;
    double accepted_at;
    struct endpoint client, server;
};

struct relay {
    int listener, epoll;
    struct fallback_server *fallback;
    LIST_HEAD(, connection) connections;
};

/* Adds a socket to the epoll set. Events are edge-triggered, so each must be followed by reading and writing until
 * one of them would block. The listening socket has a NULL endpoint. */
static bool watch(struct relay *relay, int socket, struct endpoint *endpoint)
{
    return epoll_ctl(relay->epoll, EPOLL_CTL_ADD, socket,
                     &(struct epoll_event){EPOLLIN | EPOLLOUT | EPOLLET, {.ptr = endpoint}}) == 0;
}

static void close_endpoint(struct endpoint *endpoint)
{
    if (endpoint->socket >= 0)
        close(endpoint->socket);
    endpoint->socket = -1;
}

/* A host that vanishes does not close its connections, so keepalive and a limit on SYN retries have to detect it. */
static void set_socket_options(int socket)
{
    static const int settings[][3] = {{IPPROTO_TCP, TCP_NODELAY, 1},   {IPPROTO_TCP, TCP_SYNCNT, 2},
                                      {SOL_SOCKET, SO_KEEPALIVE, 1},   {IPPROTO_TCP, TCP_KEEPIDLE, 15},
                                      {IPPROTO_TCP, TCP_KEEPINTVL, 5}, {IPPROTO_TCP, TCP_KEEPCNT, 6}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        (void)setsockopt(socket, settings[i][0], settings[i][1], &settings[i][2], sizeof(int));
}

static void connect_to_server(struct relay *relay, struct connection *connection, const struct addrinfo *server)
{
    int out = connection->server.socket = socket(server->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    set_socket_options(out);
    if (out >= 0 && (connect(out, server->ai_addr, server->ai_addrlen) == 0 || errno == EINPROGRESS) &&
        watch(relay, out, &connection->server))
        connection->state = CONNECTING;
    else
        close_endpoint(&connection->server);
}

static void accept_clients(struct relay *relay, const struct addrinfo *server)
{
    for (int client; (client = accept4(relay->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        struct error ignored;
        struct connection *connection = memory_new(1, sizeof *connection, &ignored);
        if (!connection || !watch(relay, client, &connection->client)) {
            close(client);
            free(connection);
            continue;
        }
        set_socket_options(client);
        connection->accepted_at = clock_now();
        connection->client.connection = connection->server.connection = connection;
        connection->client.socket = client;
        connection->server.socket = -1;
        LIST_INSERT_HEAD(&relay->connections, connection, entry);
        if (server)
            connect_to_server(relay, connection, server);
    }
}

/* Copies bytes until a read or a write would block. Returns false once either socket has closed or failed. */
static bool forward(struct endpoint *from, const struct endpoint *to)
{
    for (;;) {
        ssize_t moved = from->size > 0 ? write(to->socket, from->bytes + from->start, from->size)
                                       : read(from->socket, from->bytes, sizeof from->bytes);
        if (moved <= 0)
            return moved < 0 && errno == EAGAIN;
        from->start = from->size > 0 ? from->start + (size_t)moved : 0;
        from->size = from->size > 0 ? from->size - (size_t)moved : (size_t)moved;
    }
}

static void close_connection(struct connection *connection)
{
    close_endpoint(&connection->client);
    close_endpoint(&connection->server);
    connection->state = CLOSED;
}

static void handle_event(struct endpoint *endpoint, uint32_t events)
{
    struct connection *connection = endpoint->connection;
    if (connection->state == CONNECTING && endpoint == &connection->server) {
        connection->state = events & (EPOLLERR | EPOLLHUP) ? HELD : FORWARDING;
        if (connection->state == HELD)
            close_endpoint(endpoint);
    }
    if (connection->state == FORWARDING &&
        !(forward(&connection->server, &connection->client) && forward(&connection->client, &connection->server)))
        close_connection(connection);
}

/* Closes a held connection whose client has left or sends nothing, and hands one that has waited long enough to the
 * fallback server. Otherwise tries to connect to the server again. */
static void retry_held(struct relay *relay, struct connection *connection, const struct addrinfo *server)
{
    char start[128] = "";
    ssize_t size = recv(connection->client.socket, start, sizeof start - 1, MSG_PEEK);
    double waited = clock_now() - connection->accepted_at;
    if (size == 0 || (size < 0 && (errno != EAGAIN || waited > REQUEST_TIMEOUT))) {
        close_connection(connection);
    } else if (size > 0 && waited >= fallback_hold_seconds(start)) {
        (void)epoll_ctl(relay->epoll, EPOLL_CTL_DEL, connection->client.socket, NULL);
        fallback_server_answer(relay->fallback, connection->client.socket);
        connection->client.socket = -1;
        close_connection(connection);
    } else if (server) {
        connect_to_server(relay, connection, server);
    }
}

/* Retries the held connections and frees the closed ones. With `closing`, closes every connection first. */
static void sweep_connections(struct relay *relay, const struct addrinfo *server, bool closing)
{
    for (struct connection *connection = LIST_FIRST(&relay->connections), *next; connection; connection = next) {
        next = LIST_NEXT(connection, entry);
        if (closing)
            close_connection(connection);
        if (connection->state == HELD)
            retry_held(relay, connection, server);
        if (connection->state == CLOSED) {
            LIST_REMOVE(connection, entry);
            free(connection);
        }
    }
}

void relay_run(struct relay *relay, const struct addrinfo *server)
{
    sweep_connections(relay, server, false);
    accept_clients(relay, server); /* an earlier accept may have failed for lack of descriptors */
    for (double start = clock_now(); clock_now() - start < RUN_SECONDS;) {
        struct epoll_event events[64];
        int count = epoll_wait(relay->epoll, events, COUNT_OF(events), (int)(RUN_SECONDS * 1000));
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                handle_event(events[i].data.ptr, events[i].events);
            else
                accept_clients(relay, server);
        }
    }
}

struct relay *relay_create(int listener, struct fallback_server *fallback, struct error *err)
{
    struct relay *relay = memory_new(1, sizeof *relay, err);
    if (!relay)
        return NULL;
    *relay = (struct relay){listener, epoll_create1(EPOLL_CLOEXEC), fallback};
    if (relay->epoll >= 0 && watch(relay, listener, NULL))
        return relay;
    error_set_errno(err, "cannot watch for connections");
    relay_destroy(relay);
    return NULL;
}

void relay_destroy(struct relay *relay)
{
    if (!relay)
        return;
    sweep_connections(relay, NULL, true);
    if (relay->epoll >= 0)
        close(relay->epoll);
    free(relay);
}
