#include "engine/head/sessions.h"

#include "base/clock.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/head/sampling/cancellation.h"

#include <stdlib.h>

bool sessions_add(void *context, const struct session_record *record, struct error *err)
{
    struct engine *engine = context;
    struct tenant *tenant = tenants_get(engine, record->tenant, err);
    struct session *session = tenant ? memory_new(1, sizeof *session, err) : NULL;
    if (!session)
        return false;
    session->tenant = tenant;
    text_copy(session->id, sizeof session->id, record->id);
    text_copy(session->resources, sizeof session->resources, record->resources);
    session->finished = record->finished;
    session->last_heard = clock_now();
    pthread_mutex_lock(&engine->lock);
    bool ok = table_add(&engine->sessions, session->id, session, err);
    tenant->held[HELD_SESSIONS] += ok;
    pthread_mutex_unlock(&engine->lock);
    if (!ok)
        free(session);
    return ok;
}

bool engine_create_session(struct engine *engine, struct tenant *tenant, const char *details, const char *resources,
                           char id[ID_SIZE], struct error *err)
{
    struct session_record record = {0};
    text_copy(record.resources, sizeof record.resources, resources ? resources : "");
    text_copy(record.id, sizeof record.id, secret_hex(12).text);
    text_copy(record.tenant, sizeof record.tenant, tenant->name);
    text_copy(id, ID_SIZE, record.id);
    return tenants_check_room(engine, tenant, HELD_SESSIONS, err) &&
           records_add_session(engine->store, &record, details, err) && sessions_add(engine, &record, err);
}

struct session *sessions_touch(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err)
{
    struct session *session = engine_find(engine, &engine->sessions, id);
    if (session && session->tenant == tenant && !session->finished) {
        session->last_heard = clock_now();
        return session;
    }
    error_set(err, ERROR_NOT_FOUND, "the session %.100s has finished, or never was", id);
    return NULL;
}

bool engine_heartbeat(struct engine *engine, struct tenant *tenant, const char *session)
{
    struct error ignored;
    return sessions_touch(engine, tenant, session, &ignored) != NULL;
}

bool session_is_inactive(const struct engine *engine, const struct session *session)
{
    return session->finished || clock_now() - session->last_heard > engine->options.session_timeout;
}

bool engine_finish_session(struct engine *engine, struct tenant *tenant, const char *id, const char *reason,
                           const char *detail, struct error *err)
{
    struct session *session = engine_find(engine, &engine->sessions, id);
    if (!session || session->tenant != tenant)
        return true; /* the session may have finished before a restart */
    if (!records_finish_session(engine->store, id, reason, detail, err))
        return false;
    session->finished = true;
    cancellation_sweep(engine);
    tasks_wake(engine->tasks, &engine->record_sweep_task);
    pthread_cond_signal(&engine->housekeeping_wake);
    engine_wake_runs(engine);
    return true;
}
