#include "launcher/gateway/relay.h"

#include "base/clock.h"
#include "base/memory.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <unistd.h>

#define TICK 0.25
#define SILENT_SECONDS 60 /* that a client may take to begin its request */

struct end {
    struct link *link;
    int socket;
    size_t start, size; /* of what has been read from it and not yet passed on */
    char bytes[16 * KIB];
};

struct link {
    LIST_ENTRY(link) entry;
    enum { HELD, CONNECTING, JOINED, CLOSED } state;
    double since;
    struct end client, server;
};

struct relay {
    int listener, epoll;
    struct waiting_room *room;
    LIST_HEAD(, link) links;
};

/* Edge-triggered, so every event is followed by reading and writing until neither can go on. */
static bool watch(struct relay *relay, int socket, struct end *end)
{
    return epoll_ctl(relay->epoll, EPOLL_CTL_ADD, socket,
                     &(struct epoll_event){EPOLLIN | EPOLLOUT | EPOLLET, {.ptr = end}}) == 0;
}

static void hang_up(struct end *end)
{
    if (end->socket >= 0)
        close(end->socket);
    end->socket = -1;
}

/* A host that vanishes closes nothing, so it has to be found out. */
static void tune(int socket)
{
    static const int settings[][3] = {{IPPROTO_TCP, TCP_NODELAY, 1},   {IPPROTO_TCP, TCP_SYNCNT, 2},
                                      {SOL_SOCKET, SO_KEEPALIVE, 1},   {IPPROTO_TCP, TCP_KEEPIDLE, 15},
                                      {IPPROTO_TCP, TCP_KEEPINTVL, 5}, {IPPROTO_TCP, TCP_KEEPCNT, 6}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        (void)setsockopt(socket, settings[i][0], settings[i][1], &settings[i][2], sizeof(int));
}

static void reach_out(struct relay *relay, struct link *link, const struct addrinfo *server)
{
    int out = link->server.socket = socket(server->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    tune(out);
    if (out >= 0 && (connect(out, server->ai_addr, server->ai_addrlen) == 0 || errno == EINPROGRESS) &&
        watch(relay, out, &link->server))
        link->state = CONNECTING;
    else
        hang_up(&link->server);
}

static void accept_clients(struct relay *relay, const struct addrinfo *server)
{
    for (int client; (client = accept4(relay->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        struct error ignored;
        struct link *link = memory_new(1, sizeof *link, &ignored);
        if (!link || !watch(relay, client, &link->client)) {
            close(client);
            free(link);
            continue;
        }
        tune(client);
        link->since = clock_now();
        link->client.link = link->server.link = link;
        link->client.socket = client;
        link->server.socket = -1;
        LIST_INSERT_HEAD(&relay->links, link, entry);
        if (server)
            reach_out(relay, link, server);
    }
}

/* False once either end has closed. */
static bool pump(struct end *from, const struct end *to)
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

static void close_link(struct link *link)
{
    hang_up(&link->client);
    hang_up(&link->server);
    link->state = CLOSED;
}

static void handle(struct end *end, uint32_t events)
{
    struct link *link = end->link;
    if (link->state == CONNECTING && end == &link->server) {
        link->state = events & (EPOLLERR | EPOLLHUP) ? HELD : JOINED;
        if (link->state == HELD)
            hang_up(end);
    }
    if (link->state == JOINED && !(pump(&link->server, &link->client) && pump(&link->client, &link->server)))
        close_link(link);
}

static void reconsider(struct relay *relay, struct link *link, const struct addrinfo *server)
{
    char start[128] = "";
    ssize_t size = recv(link->client.socket, start, sizeof start - 1, MSG_PEEK);
    double waited = clock_now() - link->since;
    if (size == 0 || (size < 0 && (errno != EAGAIN || waited > SILENT_SECONDS))) {
        close_link(link);
    } else if (size > 0 && waited >= waiting_patience(start)) {
        (void)epoll_ctl(relay->epoll, EPOLL_CTL_DEL, link->client.socket, NULL);
        waiting_room_answer(relay->room, link->client.socket);
        link->client.socket = -1;
        close_link(link);
    } else if (server) {
        reach_out(relay, link, server);
    }
}

static void tend_links(struct relay *relay, const struct addrinfo *server, bool closing)
{
    for (struct link *link = LIST_FIRST(&relay->links), *next; link; link = next) {
        next = LIST_NEXT(link, entry);
        if (closing)
            close_link(link);
        if (link->state == HELD)
            reconsider(relay, link, server);
        if (link->state == CLOSED) {
            LIST_REMOVE(link, entry);
            free(link);
        }
    }
}

void relay_run(struct relay *relay, const struct addrinfo *server)
{
    tend_links(relay, server, false);
    accept_clients(relay, server); /* in case descriptors had run out */
    for (double start = clock_now(); clock_now() - start < TICK;) {
        struct epoll_event events[64];
        int count = epoll_wait(relay->epoll, events, COUNT_OF(events), (int)(TICK * 1000));
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                handle(events[i].data.ptr, events[i].events);
            else
                accept_clients(relay, server);
        }
    }
}

struct relay *relay_create(int listener, struct waiting_room *room, struct error *err)
{
    struct relay *relay = memory_new(1, sizeof *relay, err);
    if (!relay)
        return NULL;
    *relay = (struct relay){listener, epoll_create1(EPOLL_CLOEXEC), room};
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
    tend_links(relay, NULL, true);
    if (relay->epoll >= 0)
        close(relay->epoll);
    free(relay);
}
