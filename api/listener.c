#include "api/listener.h"

#include "base/file.h"
#include "base/text.h"

#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

static bool bind_and_listen(struct listener *listener, const struct addrinfo *address)
{
    listener->socket = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    /* SO_REUSEADDR lets a server restart while the connections of a killed one still linger on the port. */
    return listener->socket >= 0 &&
           setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
           bind(listener->socket, address->ai_addr, address->ai_addrlen) == 0 &&
           listen(listener->socket, SOMAXCONN) == 0;
}

static bool set_port_and_url(struct listener *listener, const char *host)
{
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    char port[16], name[256] = "";
    if (getsockname(listener->socket, (struct sockaddr *)&bound, &size) != 0 ||
        getnameinfo((struct sockaddr *)&bound, size, NULL, 0, port, sizeof port, NI_NUMERICSERV) != 0)
        return false;
    listener->port = (int)strtol(port, NULL, 10);
    /* A client cannot connect to a wildcard address, so the URL uses the machine's name. */
    if ((text_equal(host, "0.0.0.0") || text_equal(host, "::")) && gethostname(name, sizeof name - 1) == 0)
        host = name;
    bool bracketed = strchr(host, ':') != NULL;
    return text_format(listener->url, sizeof listener->url, "http://%s%s%s:%s", bracketed ? "[" : "", host,
                       bracketed ? "]" : "", port);
}

bool listener_open(struct listener *listener, const char *host, int port, struct error *err)
{
    *listener = (struct listener){.socket = -1};
    char service[16];
    text_format(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int code =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE}, &addresses);
    if (code != 0)
        return fail(err, ERROR_USER, "--host %s: %s", host, gai_strerror(code));
    bool ok = (bind_and_listen(listener, addresses) && set_port_and_url(listener, host)) ||
              fail_errno(err, "cannot listen on port %d of %s (see --port and --host)", port, host);
    freeaddrinfo(addresses);
    if (!ok) {
        err->kind = ERROR_USER;
        listener_close(listener);
    }
    return ok;
}

void listener_close(struct listener *listener)
{
    if (listener->socket >= 0)
        close(listener->socket);
    listener->socket = -1;
    buffer_free(&listener->certificate);
    buffer_free(&listener->private_key);
}

bool listener_enable_tls(struct listener *listener, const char *certificate, const char *private_key, struct error *err)
{
    if (!certificate[0] != !private_key[0])
        return fail(err, ERROR_USER, "give both --tls-cert and --tls-key, or neither");
    if (!certificate[0])
        return true;
    char plain[sizeof listener->url];
    text_copy(plain, sizeof plain, listener->url);
    text_format(listener->url, sizeof listener->url, "https%s", plain + strlen("http"));
    if (file_read(certificate, &listener->certificate, err) && file_read(private_key, &listener->private_key, err))
        return true;
    err->kind = ERROR_USER;
    return false;
}

#define MAX_CONNECTIONS 100000
#define RESERVED_DESCRIPTORS 256 /* left for everything other than connections */

unsigned listener_raise_connection_limit(void)
{
    struct rlimit limit = {0};
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    return (unsigned)MIN(MAX(limit.rlim_cur, (rlim_t)2 * RESERVED_DESCRIPTORS) - RESERVED_DESCRIPTORS, MAX_CONNECTIONS);
}
