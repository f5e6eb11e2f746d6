/* Takes each HTTP request from its headers to its response. The top of request_context.c has the state machine. */
#pragma once

#include "api/http.h"

struct MHD_Connection;

/* A request, with what the server keeps about it and handlers do not see. */
struct request_context;

/* What the requests of one server share. */
struct request_set;

/* `tls` says whether the connections are encrypted. */
struct request_set *request_set_create(const struct service *service, const struct http_backend *backend, bool tls,
                                       struct error *err);

/* Returns how many requests are in the state. Any thread may call it. */
int request_set_count(const struct request_set *set, enum http_state state);

/* Ends every wait, lets the I/O threads finish their queues, and returns once no connection is suspended. From then on,
 * a connection that would have to be suspended is closed. */
void request_set_end_waits(struct request_set *set);

/* Call it after all the set's requests have been destroyed. `set` may be NULL. */
void request_set_destroy(struct request_set *set);

/* Only a connection's HTTP thread may call the functions below. */

/* `tracked` is the same connection, as api/connections.c knows it. */
struct request_context *request_context_create(struct request_set *set, struct MHD_Connection *connection,
                                               struct connection *tracked, struct error *err);

/* Takes one step of the state machine, and returns false to have the connection closed. While the body is arriving,
 * *size is that of its next part, or 0 at its end. It is set to 0 once the part has been consumed. */
bool request_context_advance(struct request_context *context, const char *method, const char *url, const char *data,
                             size_t *size);

/* `context` may be NULL. */
void request_context_destroy(struct request_context *context);
