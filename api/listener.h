/* The socket that clients connect to. It is opened before the model is loaded, so that a taken port is found at once.
 */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct listener {
    int socket; /* -1 if closed */
    int port;
    struct buffer certificate, private_key; /* PEM; empty without TLS */
    char url[320];                          /* for clients */
};

/* Port 0 picks a free one. */
bool listener_open(struct listener *listener, const char *host, int port, struct error *err);
void listener_close(struct listener *listener);

/* Every pending future holds a connection, and the usual limit of 1,024 descriptors is soon reached. Returns how many
 * connections the process may then have. */
unsigned listener_raise_connection_limit(void);

/* Has an open listener speak TLS, unless both paths are empty. */
bool listener_secure(struct listener *listener, const char *certificate, const char *private_key, struct error *err);

#define LISTENER_TLS_ADVICE "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM"
