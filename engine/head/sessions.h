/* Sessions: a client from its first call until it says that it has finished, or falls silent. */
#pragma once

#include "engine/head/state.h"

/* `context` is the engine, as for a visitor of the records. */
bool sessions_add(void *context, const struct session_record *record, struct error *err);
/* Fails unless the session is open. It counts as a sign of life. */
struct session *sessions_open(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err);
bool session_is_inactive(const struct engine *engine, const struct session *session);
