/* Connections on their way through the gateway. Bytes pass unread, so TLS and large downloads do too.
 *
 * A new connection is held until the server can be reached, or its client is about to give up; then it goes to the
 * waiting room. One that the server drops is dropped, and the SDK makes another. */
#pragma once

#include "launcher/gateway/fallback.h"

#include <netdb.h>

struct relay;

/* Both must outlive it. */
struct relay *relay_create(int listener, struct fallback_server *fallback, struct error *err);
void relay_destroy(struct relay *relay);

/* Works for a fraction of a second. `server` is NULL while there is none. */
void relay_run(struct relay *relay, const struct addrinfo *server);
