/* What the gateway says while there is no server: for each route, the reply that the SDK waits longest on. */
#pragma once

#include "api/listener.h"
#include "base/error.h"

struct fallback_server;

struct fallback_server *fallback_server_create(const struct listener *listener, struct error *err);
void fallback_server_destroy(struct fallback_server *fallback);

/* How many seconds a request that starts with these bytes may be held before its client would give up on it. */
double fallback_hold_seconds(const char *start);

/* Takes over a connection from which nothing has been read, answers one request, and closes it. */
void fallback_server_answer(struct fallback_server *fallback, int connection);
