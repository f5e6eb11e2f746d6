/* Asking a running server. It is found, and the administrator's key too, in the state directory. */
#pragma once

#include "launcher/options/options.h"

#include <jansson.h>

/* GET, or with a body POST, which it takes ownership of. The answer is for json_decref. A server that a POST makes stop
 * may close the connection before its answer is out: that gives an empty one. */
json_t *client_request(const struct options *options, const char *route, json_t *body, struct error *err);
