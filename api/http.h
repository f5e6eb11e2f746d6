/* The HTTP server. Its threads only parse and hand over: a connection that has to wait, for a future or for the disk,
 * is suspended, and so costs no thread. */
#pragma once

#include "api/exchange.h"
#include "api/listener.h"

struct http;

/* Takes over the listener's socket. */
struct http *http_start(struct listener *listener, const struct service *service, struct error *err);

/* Clients that are cut off try again by themselves. */
void http_stop(struct http *http);
