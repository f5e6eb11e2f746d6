/* What the gateway says while there is no server: for each route, the reply that the SDK waits longest on. */
#pragma once

#include "api/listener.h"
#include "base/error.h"

struct waiting_room;

struct waiting_room *waiting_room_create(const struct listener *listener, struct error *err);
void waiting_room_destroy(struct waiting_room *room);

/* How many seconds a request that starts with these bytes may be held before its client would give up on it. */
double waiting_patience(const char *start);

/* Takes over a connection from which nothing has been read, answers one request, and closes it. */
void waiting_room_answer(struct waiting_room *room, int connection);
