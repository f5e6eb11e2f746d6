/* The routes that delete, publish, copy or set the lifetime of a saved checkpoint. */
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/text.h"
#include "engine/head/files/copies.h"
#include "engine/store/catalog.h"

void route_checkpoint_path(const struct http_request *request, char out[CHECKPOINT_PATH_SIZE])
{
    text_format(out, CHECKPOINT_PATH_SIZE, "tinker://%s/%s/%s", request->path_parameters[0],
                request->path_parameters[1], request->path_parameters[2]);
}

static bool change_checkpoint(struct http_request *request, enum checkpoint_change what, int64_t value,
                              struct error *err)
{
    char path[CHECKPOINT_PATH_SIZE];
    route_checkpoint_path(request, path);
    return catalog_change_checkpoint(engine_store(request->engine), request->tenant->name, path, what, value, err) &&
           http_respond_empty(request, err);
}

bool route_delete_checkpoint(struct http_request *request, struct error *err)
{
    return change_checkpoint(request, CHECKPOINT_DELETE, 0, err);
}

bool route_publish(struct http_request *request, struct error *err)
{
    return change_checkpoint(request, CHECKPOINT_SET_PUBLIC, true, err);
}

bool route_unpublish(struct http_request *request, struct error *err)
{
    return change_checkpoint(request, CHECKPOINT_SET_PUBLIC, false, err);
}

bool route_set_ttl(struct http_request *request, struct error *err)
{
    int64_t lifetime = 0;
    return route_read_ttl(request->json, &lifetime, err) &&
           change_checkpoint(request, CHECKPOINT_SET_LIFETIME, lifetime, err);
}

/* The destination project is only a label, so any name is accepted. */
bool route_copy_weights(struct http_request *request, struct error *err)
{
    const char *source = http_required_text(request, "source_path", err), *project = NULL;
    char path[CHECKPOINT_PATH_SIZE];
    int64_t lifetime = 0;
    return source && field_name(request->json, "destination_project_id", FIELD_MAX_PROJECT, &project, err) &&
           route_read_ttl(request->json, &lifetime, err) &&
           copies_make(request->engine, request->tenant, source, project, lifetime, request->idempotency_key, path,
                       err) &&
           http_respond_json(request, 200, json_pack("{ss}", "tinker_path", path), err);
}
