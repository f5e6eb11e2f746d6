/* Relays TCP connections between clients and the server. Bytes are forwarded without being parsed, so TLS and large
 * downloads work too.
 *
 * A new connection is held until the server can be reached. If the client is about to time out first, the connection
 * is handed to the fallback server. When the server closes a connection, the relay closes the client's too, and the
 * SDK reconnects. */
#pragma once

#include "launcher/gateway/fallback.h"

#include <netdb.h>

struct relay;

/* The listening socket and the fallback server must outlive the relay. */
struct relay *relay_create(int listener, struct fallback_server *fallback, struct error *err);
void relay_destroy(struct relay *relay);

/* Accepts and relays connections for a fraction of a second, then returns. `server` is NULL while there is no
 * server. */
void relay_run(struct relay *relay, const struct addrinfo *server);
