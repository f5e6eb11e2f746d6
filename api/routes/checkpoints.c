/* Changes to checkpoints that have been saved. */
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/text.h"
#include "engine/head/files/copies.h"
#include "engine/store/catalog.h"

void route_checkpoint_path(const struct exchange *exchange, char out[CHECKPOINT_PATH_SIZE])
{
    text_format(out, CHECKPOINT_PATH_SIZE, "tinker://%s/%s/%s", exchange->parameters[0], exchange->parameters[1],
                exchange->parameters[2]);
}

static bool change(struct exchange *exchange, enum checkpoint_change what, int64_t value, struct error *err)
{
    char path[CHECKPOINT_PATH_SIZE];
    route_checkpoint_path(exchange, path);
    return catalog_change_checkpoint(engine_store(exchange->engine), exchange->tenant->name, path, what, value, err) &&
           route_nothing(exchange, err);
}

bool route_delete_checkpoint(struct exchange *exchange, struct error *err)
{
    return change(exchange, CHECKPOINT_DELETE, 0, err);
}

bool route_publish(struct exchange *exchange, struct error *err)
{
    return change(exchange, CHECKPOINT_SET_PUBLIC, true, err);
}

bool route_unpublish(struct exchange *exchange, struct error *err)
{
    return change(exchange, CHECKPOINT_SET_PUBLIC, false, err);
}

bool route_set_ttl(struct exchange *exchange, struct error *err)
{
    int64_t lifetime = 0;
    return route_read_ttl(exchange->json, &lifetime, err) && change(exchange, CHECKPOINT_SET_LIFETIME, lifetime, err);
}

/* A project is only a label. */
bool route_copy(struct exchange *exchange, struct error *err)
{
    const char *source = exchange_text(exchange, "source_path", err), *project = NULL;
    char path[CHECKPOINT_PATH_SIZE];
    int64_t lifetime = 0;
    return source && field_text(exchange->json, "destination_project_id", &project, err) &&
           route_read_ttl(exchange->json, &lifetime, err) &&
           copies_make(exchange->engine, exchange->tenant, source, project, lifetime, exchange->idempotency_key, path,
                       err) &&
           exchange_respond(exchange, 200, json_pack("{ss}", "tinker_path", path), err);
}
