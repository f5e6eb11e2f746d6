/* A session lasts from a client's first call until the client says that it has finished, or stays silent for too
 * long. */
#pragma once

#include "engine/head/state.h"

/* Adds a session to the engine's table. `context` is the engine, so that this fits a struct record_visitor. */
bool sessions_add(void *context, const struct session_record *record, struct error *err);
/* Returns the tenant's session and notes that its client is alive. Fails if the session is unknown or finished. */
struct session *sessions_touch(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err);
/* Returns whether the session has finished, or its client has been silent for the session timeout. */
bool session_is_inactive(const struct engine *engine, const struct session *session);
