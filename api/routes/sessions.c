/* Sessions, from their creation to their end. */
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "engine/store/catalog.h"

#include <stdlib.h>
#include <string.h>

bool route_create_session(struct exchange *exchange, struct error *err)
{
    char id[ID_SIZE], *details = exchange->json ? json_dumps(exchange->json, JSON_COMPACT) : strdup("{}");
    const char *resources, *text;
    json_t *metadata;
    bool ok = details ? field_object(exchange->json, "user_metadata", &metadata, err) &&
                            field_text(exchange->json, "display_name", &text, err) &&
                            field_text(exchange->json, "project_id", &text, err) &&
                            exchange_resources(exchange, &resources, err) &&
                            engine_create_session(exchange->engine, exchange->tenant, details, resources, id, err)
                      : fail(err, ERROR_SERVER, "out of memory");
    free(details);
    return ok && exchange_respond(exchange, 200, json_pack("{ss}", "session_id", id), err);
}

bool route_heartbeat(struct exchange *exchange, struct error *err)
{
    const char *session = exchange_text(exchange, "session_id", err);
    if (!session)
        return false;
    return engine_heartbeat(exchange->engine, exchange->tenant, session)
               ? route_nothing(exchange, err)
               : exchange_respond_detail(exchange, 410, "the session has finished", err);
}

bool route_finish_session(struct exchange *exchange, struct error *err)
{
    const char *reason = "success", *detail = NULL;
    return field_text(json_member(exchange->json, "reason"), "type", &reason, err) &&
           field_text(exchange->json, "detail", &detail, err) &&
           engine_finish_session(exchange->engine, exchange->tenant, exchange->parameters[0], reason, detail, err) &&
           route_nothing(exchange, err);
}

bool route_set_project(struct exchange *exchange, struct error *err)
{
    const char *project = exchange_text(exchange, "project_id", err);
    return project &&
           catalog_set_project(engine_store(exchange->engine), exchange->tenant->name, exchange->parameters[0], project,
                               err) &&
           route_nothing(exchange, err);
}
