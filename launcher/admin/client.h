/* The HTTP client with which subcommands call a running server. The server's address and the administrator's key are
 * read from the state directory. */
#pragma once

#include "launcher/options/options.h"

#include <jansson.h>

/* Sends a POST of `body`, whose reference it takes over, or a GET if `body` is NULL. Returns the reply, which the
 * caller releases with json_decref, or NULL on failure. A POST that stops the server may get no reply before the
 * connection closes; the result is then an empty object. */
json_t *client_request(const struct options *options, const char *route, json_t *body, struct error *err);
