/* What the subcommands of tinkerd ask of a running server. */
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"

bool route_stop(struct exchange *exchange, struct error *err)
{
    exchange->service->request_stop();
    return route_nothing(exchange, err);
}

bool route_scale(struct exchange *exchange, struct error *err)
{
    const char *group = NULL;
    int replicas = 0;
    bool restarts;
    return field_require(exchange->json, "replicas", err) &&
           field_int(exchange->json, "replicas", 0, 1 << 16, &replicas, err) &&
           field_text(exchange->json, "group", &group, err) &&
           engine_scale(exchange->engine, group, replicas, &restarts, err) &&
           exchange_respond(exchange, 200, json_pack("{sb}", "restarts", restarts), err);
}

bool route_reload_keys(struct exchange *exchange, struct error *err)
{
    return tenants_load_keys(exchange->engine, err) && route_nothing(exchange, err);
}

bool route_list_routes(struct exchange *exchange, struct error *err)
{
    json_t *list = json_array();
    for (const struct route *route = routes; route->path; route++)
        json_list_add(&list, json_pack("[ss]", route->method, route->path));
    return exchange_respond(exchange, 200, json_pack("{so}", "routes", list), err);
}
