/* The HTTP server. Its connection threads only parse requests and hand them to the engine. A connection that has to
 * wait, for a future, the disk or memory, is suspended and holds no thread. */
#pragma once

#include "api/http_request.h"
#include "api/listener.h"

struct http;

/* The states of a request. The top of http.c explains each one, and the moves between them. */
enum http_state {
    HTTP_NEW,
    HTTP_EXPECTING_BODY,
    HTTP_WAITING_FOR_MEMORY,
    HTTP_READING_BODY,
    HTTP_DISCARDING_BODY,
    HTTP_HANDLING_ON_IO_THREAD,
    HTTP_WAITING_FOR_FUTURE,
    HTTP_CONTINUING_ON_IO_THREAD,
    HTTP_RESPONDING,
};

/* Starts the server's threads. The server takes ownership of the listener's socket. */
struct http *http_start(struct listener *listener, const struct service *service, struct error *err);

/* Closes every connection, joins the threads and frees the server, which may be NULL. A client whose request is cut off
 * retries by itself. */
void http_stop(struct http *http);
