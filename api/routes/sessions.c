/* The routes that create a session, keep it alive, set its project and finish it. */
#include "api/codec/catalog_json.h"
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/store/catalog.h"

#include <stdlib.h>
#include <string.h>

bool route_create_session(struct http_request *request, struct error *err)
{
    char id[ID_SIZE], *details = request->json ? json_dumps(request->json, JSON_COMPACT) : strdup("{}");
    const char *resources, *text;
    json_t *metadata;
    bool ok = (details || fail(err, ERROR_SERVER, "out of memory")) &&
              (strlen(details) <= FIELD_MAX_STORED ||
               fail(err, ERROR_USER, "a session's user_metadata, name and tags may have %s of JSON at most",
                    text_size(FIELD_MAX_STORED).text)) &&
              field_object(request->json, "user_metadata", &metadata, err) &&
              field_text(request->json, "display_name", &text, err) &&
              field_name(request->json, "project_id", FIELD_MAX_PROJECT, &text, err) &&
              http_requested_resources(request, &resources, err) &&
              engine_create_session(request->engine, request->tenant, details, resources, id, err);
    free(details);
    return ok && http_respond_json(request, 200, json_pack("{ss}", "session_id", id), err);
}

bool route_heartbeat(struct http_request *request, struct error *err)
{
    const char *session = http_required_text(request, "session_id", err);
    if (!session)
        return false;
    return engine_heartbeat(request->engine, request->tenant, session)
               ? http_respond_empty(request, err)
               : http_respond_detail(request, 410, "the session has finished", err);
}

bool route_finish_session(struct http_request *request, struct error *err)
{
    const char *reason = "success", *detail = NULL;
    return field_text(json_member(request->json, "reason"), "type", &reason, err) &&
           (catalog_json_is_client_reason(reason) ||
            fail(err, ERROR_USER, "the reason must be success, errored or interrupted")) &&
           field_text(request->json, "detail", &detail, err) &&
           engine_finish_session(request->engine, request->tenant, request->path_parameters[0], reason, detail, err) &&
           http_respond_empty(request, err);
}

bool route_set_project(struct http_request *request, struct error *err)
{
    const char *project = NULL;
    return field_require(request->json, "project_id", err) &&
           field_name(request->json, "project_id", FIELD_MAX_PROJECT, &project, err) &&
           catalog_set_project(engine_store(request->engine), request->tenant->name, request->path_parameters[0],
                               project, err) &&
           http_respond_empty(request, err);
}
