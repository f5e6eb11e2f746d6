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
#define MOVES_PER_TURN 32  /* reads and writes for one socket, or accepts, before the others get their turn */

struct endpoint {
    struct connection *connection;
    int socket;
    size_t start, size; /* the part of `bytes` that was read from the socket and is not yet forwarded */
    char bytes[16 * KIB];
};

struct connection {
    TAILQ_ENTRY(connection) entry;
    enum { HELD, CONNECTING, FORWARDING, CLOSED } state;
    double accepted_at;
    size_t bytes_since_progress;
    struct endpoint client, server;
};

TAILQ_HEAD(connection_queue, connection);

struct relay {
    int listener, epoll;
    struct fallback_server *fallback;
    int capacity, count;            /* of `open` */
    struct connection_queue open;   /* in the order in which they last made progress */
    struct connection_queue closed; /* not yet freed, because the events in hand may point at them */
};

/* Adds a socket to the epoll set, or with EPOLL_CTL_MOD has its events raised again. Events are edge-triggered, so each
 * must be followed by that, or by reading and writing until one of them would block. The listening socket has a NULL
 * endpoint. */
static bool watch(struct relay *relay, int operation, int socket, struct endpoint *endpoint)
{
    return epoll_ctl(relay->epoll, operation, socket,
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
        watch(relay, EPOLL_CTL_ADD, out, &connection->server))
        connection->state = CONNECTING;
    else
        close_endpoint(&connection->server);
}

static void close_connection(struct relay *relay, struct connection *connection)
{
    close_endpoint(&connection->client);
    close_endpoint(&connection->server);
    connection->state = CLOSED;
    TAILQ_REMOVE(&relay->open, connection, entry);
    TAILQ_INSERT_TAIL(&relay->closed, connection, entry);
    relay->count--;
}

static void add_client(struct relay *relay, int client, const struct addrinfo *server)
{
    struct error ignored;
    struct connection *connection = memory_new(1, sizeof *connection, &ignored);
    if (!connection || !watch(relay, EPOLL_CTL_ADD, client, &connection->client)) {
        close(client);
        free(connection);
        return;
    }
    if (relay->count >= relay->capacity)
        close_connection(relay, TAILQ_FIRST(&relay->open));
    set_socket_options(client);
    connection->accepted_at = clock_now();
    connection->client.connection = connection->server.connection = connection;
    connection->client.socket = client;
    connection->server.socket = -1;
    TAILQ_INSERT_TAIL(&relay->open, connection, entry);
    relay->count++;
    if (server)
        connect_to_server(relay, connection, server);
}

static void accept_clients(struct relay *relay, const struct addrinfo *server)
{
    for (int i = 0; i < MOVES_PER_TURN; i++) {
        int client = accept4(relay->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (client < 0)
            return;
        add_client(relay, client, server);
    }
    (void)watch(relay, EPOLL_CTL_MOD, relay->listener, NULL);
}

/* Progress is anything that the server sends, and each bufferful that the client does. A trickle is not progress. */
static void count_progress(struct relay *relay, struct endpoint *from, size_t size)
{
    struct connection *connection = from->connection;
    connection->bytes_since_progress += size;
    if (from == &connection->client && connection->bytes_since_progress < sizeof from->bytes)
        return;
    connection->bytes_since_progress = 0;
    TAILQ_REMOVE(&relay->open, connection, entry);
    TAILQ_INSERT_TAIL(&relay->open, connection, entry);
}

/* Copies bytes until a read or a write would block, or the turn is over. Returns false once either socket has closed or
 * failed. */
static bool forward(struct relay *relay, struct endpoint *from, struct endpoint *to)
{
    for (int i = 0; i < MOVES_PER_TURN; i++) {
        ssize_t moved = from->size > 0 ? write(to->socket, from->bytes + from->start, from->size)
                                       : read(from->socket, from->bytes, sizeof from->bytes);
        if (moved <= 0)
            return moved < 0 && errno == EAGAIN;
        if (from->size > 0)
            count_progress(relay, from, (size_t)moved);
        from->start = from->size > 0 ? from->start + (size_t)moved : 0;
        from->size = from->size > 0 ? from->size - (size_t)moved : (size_t)moved;
    }
    /* An event on either socket continues both directions, and `to` raises one as soon as it can be written. */
    return watch(relay, EPOLL_CTL_MOD, to->socket, to);
}

static void handle_event(struct relay *relay, struct endpoint *endpoint, uint32_t events)
{
    struct connection *connection = endpoint->connection;
    if (connection->state == CONNECTING && endpoint == &connection->server) {
        connection->state = events & (EPOLLERR | EPOLLHUP) ? HELD : FORWARDING;
        if (connection->state == HELD)
            close_endpoint(endpoint);
    }
    if (connection->state == FORWARDING && !(forward(relay, &connection->server, &connection->client) &&
                                             forward(relay, &connection->client, &connection->server)))
        close_connection(relay, connection);
}

/* Closes a held connection whose client has left or sends nothing, and hands one that has waited long enough to the
 * fallback server. Otherwise tries to connect to the server again. */
static void retry_held(struct relay *relay, struct connection *connection, const struct addrinfo *server)
{
    char start[128] = "";
    ssize_t size = recv(connection->client.socket, start, sizeof start - 1, MSG_PEEK);
    double waited = clock_now() - connection->accepted_at;
    if (size == 0 || (size < 0 && (errno != EAGAIN || waited > REQUEST_TIMEOUT))) {
        close_connection(relay, connection);
    } else if (size > 0 && waited >= fallback_hold_seconds(start)) {
        (void)epoll_ctl(relay->epoll, EPOLL_CTL_DEL, connection->client.socket, NULL);
        fallback_server_answer(relay->fallback, connection->client.socket);
        connection->client.socket = -1;
        close_connection(relay, connection);
    } else if (server) {
        connect_to_server(relay, connection, server);
    }
}

static void free_closed(struct relay *relay)
{
    for (struct connection *connection = TAILQ_FIRST(&relay->closed), *next; connection; connection = next) {
        next = TAILQ_NEXT(connection, entry);
        free(connection);
    }
    TAILQ_INIT(&relay->closed);
}

/* Retries the held connections and frees the closed ones. With `closing`, closes every connection instead. */
static void sweep_connections(struct relay *relay, const struct addrinfo *server, bool closing)
{
    for (struct connection *connection = TAILQ_FIRST(&relay->open), *next; connection; connection = next) {
        next = TAILQ_NEXT(connection, entry);
        if (closing)
            close_connection(relay, connection);
        else if (connection->state == HELD)
            retry_held(relay, connection, server);
    }
    free_closed(relay);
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
                handle_event(relay, events[i].data.ptr, events[i].events);
            else
                accept_clients(relay, server);
        }
        free_closed(relay);
    }
}

struct relay *relay_create(int listener, int capacity, struct fallback_server *fallback, struct error *err)
{
    struct relay *relay = memory_new(1, sizeof *relay, err);
    if (!relay)
        return NULL;
    *relay = (struct relay){listener,
                            epoll_create1(EPOLL_CLOEXEC),
                            fallback,
                            capacity,
                            .open = TAILQ_HEAD_INITIALIZER(relay->open),
                            .closed = TAILQ_HEAD_INITIALIZER(relay->closed)};
    if (relay->epoll >= 0 && watch(relay, EPOLL_CTL_ADD, listener, NULL))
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
