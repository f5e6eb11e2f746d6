/* The HTTP server. Its connection threads only parse requests and hand them to the engine. A connection that has to
 * wait, for a future, the disk or memory, is suspended and holds no thread. */
#pragma once

#include "api/http_request.h"
#include "api/listener.h"

struct http;

/* Starts the server's threads. The server takes ownership of the listener's socket. */
struct http *http_start(struct listener *listener, const struct service *service, struct error *err);

/* Closes every connection, joins the threads and frees the server, which may be NULL. A client whose request is cut off
 * retries by itself. */
void http_stop(struct http *http);
