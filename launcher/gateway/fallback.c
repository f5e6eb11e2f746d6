#include "launcher/gateway/fallback.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#define TLS_HANDSHAKE 22 /* the first byte of a TLS connection */
#define REASON "tinkerd is not running just now: its job is queued, starting or moving"

static const struct reply {
    const char *route; /* a substring of the request line; the first match wins */
    double hold_seconds;
    unsigned status;
    const char *body;
} replies[] = {
    /* After this reply the SDK polls again at once, without limit, and shows the reason. */
    {"/retrieve_future", 20, 408,
     "{\"type\":\"try_again\",\"request_id\":\"\",\"queue_state\":\"paused_capacity\",\"queue_state_reason\":\"" REASON
     "\"}"},
    {"/session_heartbeat", 0, 200, "{}"},
    {"/telemetry", 0, 200, "{\"status\":\"accepted\"}"},
    {"/dynamic_config", 0, 200, "{}"},
    {"/healthz", 0, 503, "{\"detail\":\"" REASON "\"}"},
    /* The SDK retries the next two routes only ten times, so each attempt is held as long as possible. */
    {"/create_", 50, 503, "{\"detail\":\"" REASON "\"}"},
    {"/client/config", 50, 503, "{\"detail\":\"" REASON "\"}"},
    /* The SDK takes 402 for a pause in billing, and waits. After any other status it gives up in five minutes. */
    {"", 20, 402, "{\"detail\":\"nothing is owed; " REASON "\"}"},
};

static const struct reply *find_reply(const char *line)
{
    const struct reply *reply = replies;
    while (!memmem(line, strcspn(line, "\r\n"), reply->route, strlen(reply->route)))
        reply++;
    return reply;
}

double fallback_hold_seconds(const char *start)
{
    return start[0] == TLS_HANDSHAKE ? 2 : find_reply(start)->hold_seconds; /* the SDK gives a handshake five seconds */
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *url, const char *method,
                                  const char *version, const char *data, size_t *size, void **state)
{
    (void)context, (void)method, (void)version, (void)data;
    if (!*state || *size > 0) { /* read the whole body first, or the client would not see the reply */
        *state = connection;
        *size = 0;
        return MHD_YES;
    }
    const struct reply *reply = find_reply(url);
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(reply->body), (void *)reply->body, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    const char *retries = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "x-stainless-retry-count");
    MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER,
                            retries && strtol(retries, NULL, 10) >= 2 ? "60" : "1");
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, "application/json");
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
    enum MHD_Result result = MHD_queue_response(connection, reply->status, response);
    MHD_destroy_response(response);
    return result;
}

struct fallback_server *fallback_server_create(const struct listener *listener, unsigned capacity, struct error *err)
{
    bool secure = listener->certificate.data;
    struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_CERT, 0, listener->certificate.data},
                                   {MHD_OPTION_HTTPS_MEM_KEY, 0, listener->private_key.data},
                                   {MHD_OPTION_END}};
    struct MHD_Daemon *daemon = MHD_start_daemon(
        (secure ? MHD_USE_TLS : 0) | MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, 0, NULL,
        NULL, on_request, NULL, MHD_OPTION_CONNECTION_LIMIT, capacity, MHD_OPTION_CONNECTION_TIMEOUT, 60U,
        MHD_OPTION_ARRAY, secure ? tls : tls + 2, MHD_OPTION_END);
    if (!daemon && secure)
        error_set(err, ERROR_USER, LISTENER_TLS_ADVICE);
    else if (!daemon)
        error_set_errno(err, "cannot start the HTTP server");
    return (struct fallback_server *)daemon;
}

void fallback_server_destroy(struct fallback_server *fallback)
{
    if (fallback)
        MHD_stop_daemon((struct MHD_Daemon *)fallback);
}

void fallback_server_answer(struct fallback_server *fallback, int connection)
{
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    if (getpeername(connection, (struct sockaddr *)&address, &size) == 0)
        (void)MHD_add_connection((struct MHD_Daemon *)fallback, connection, (struct sockaddr *)&address, size);
    else
        close(connection);
}
