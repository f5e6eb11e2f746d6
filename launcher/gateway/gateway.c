/* tinkerd gateway: a proxy that gives clients one fixed address while the job is queued, runs, or moves to other
 * hosts. */
#include "api/listener.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/store/keys.h"
#include "launcher/gateway/relay.h"
#include "launcher/status_files.h"
#include "launcher/subcommands.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

struct server {
    char url[sizeof(((struct server_env *)NULL)->url)]; /* empty while no server is serving */
    struct addrinfo *address;
};

/* Resolves the host and port of a URL, preferring IPv4 for a name. Returns NULL on failure. */
static struct addrinfo *resolve(const char *url)
{
    const char *start = strstr(url, "://"), *port = strrchr(url, ':');
    char host[256];
    struct addrinfo *address = NULL;
    if (!start || port <= start)
        return NULL;
    int bracketed = start[3] == '[';
    text_format(host, sizeof host, "%.*s", (int)(port - start) - 3 - 2 * bracketed, start + 3 + bracketed);
    struct addrinfo hints = {.ai_family = bracketed ? AF_INET6 : AF_INET, .ai_socktype = SOCK_STREAM};
    if (getaddrinfo(host, port + 1, &hints, &address) == 0)
        return address;
    hints.ai_family = AF_UNSPEC;
    return getaddrinfo(host, port + 1, &hints, &address) == 0 ? address : NULL;
}

/* Updates `server` from the status files, and logs any change. */
static void find_server(const char *state_directory, struct server *server)
{
    struct server_env env;
    struct error ignored;
    if (status_files_read_phase(state_directory) != PHASE_SERVING ||
        !status_files_read_env(state_directory, SERVER_ENV, &env, &ignored))
        env.url[0] = '\0';
    bool same = text_equal(env.url, server->url);
    if (same && server->address)
        return;
    if (server->address)
        freeaddrinfo(server->address);
    server->address = resolve(env.url);
    text_copy(server->url, sizeof server->url, env.url);
    if (!same && env.url[0])
        log_info("%s %s", server->address ? "forwarding to" : "cannot find the host of", env.url);
    else if (!same)
        log_info("the server has gone; clients will wait");
}

/* With --port 0, tries the previous gateway's port first, because its clients still use that port. */
static bool open_listener(const struct options *options, struct listener *listener, struct error *err)
{
    struct server_env old;
    const char *port = options->port == 0 && status_files_read_env(options->state_directory, GATEWAY_ENV, &old, err)
                           ? strrchr(old.url, ':')
                           : NULL;
    return (port && listener_open(listener, options->host, (int)strtol(port + 1, NULL, 10), err)) ||
           listener_open(listener, options->host, options->port, err);
}

bool subcommand_gateway(const struct options *options, struct error *err)
{
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop_signals, NULL);
    /* The fallback server answers at once and hangs up, so it needs few of the descriptors. */
    unsigned descriptors = listener_raise_connection_limit(), for_fallback = descriptors / 8;
    int relayed = (int)(descriptors - for_fallback) / 2;

    char key[STORE_KEY_SIZE];
    struct listener listener = {.socket = -1};
    struct server server = {0};
    struct fallback_server *fallback =
        keys_load_admin(options->state_directory, key, err) && open_listener(options, &listener, err) &&
                listener_enable_tls(&listener, options->tls_certificate, options->tls_key, err)
            ? fallback_server_create(&listener, for_fallback, err)
            : NULL;
    struct relay *relay = fallback ? relay_create(listener.socket, relayed, fallback, err) : NULL;
    bool ok = relay && status_files_write_env(options->state_directory, GATEWAY_ENV, listener.url, key, err);
    if (ok)
        log_info("the gateway is ready at %s; to connect: source %s/" GATEWAY_ENV, listener.url,
                 options->state_directory);
    while (ok && sigtimedwait(&stop_signals, NULL, &(struct timespec){0}) < 0) {
        find_server(options->state_directory, &server);
        relay_run(relay, server.address);
    }
    if (server.address)
        freeaddrinfo(server.address);
    relay_destroy(relay);
    fallback_server_destroy(fallback);
    listener_close(&listener);
    return ok;
}
