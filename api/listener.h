/* The socket that clients connect to. It is opened before the model is loaded, so that a port that is in use is
 * reported at once. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct listener {
    int socket; /* -1 if closed */
    int port;
    struct buffer certificate, private_key; /* PEM; empty without TLS */
    char url[320];                          /* the base URL to give to clients */
};

/* Binds and listens. Port 0 picks a free port. */
bool listener_open(struct listener *listener, const char *host, int port, struct error *err);
void listener_close(struct listener *listener);

/* Raises the process's limit on open files as far as is allowed, and returns how many connections it can then have.
 * Every poll of a pending future holds a connection, so the usual limit of 1,024 is soon reached. */
unsigned listener_raise_connection_limit(void);

/* Reads the certificate and key files into an open listener, and changes its URL to https. Does nothing if both paths
 * are empty. */
bool listener_enable_tls(struct listener *listener, const char *certificate, const char *private_key,
                         struct error *err);

/* The error message for a certificate or key that the TLS library rejects. */
#define LISTENER_TLS_ADVICE "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM"
