/* The routes that tinkerd's own subcommands call on a running server. */
#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "base/json.h"

bool route_stop(struct http_request *request, struct error *err)
{
    request->service->request_stop();
    return http_respond_empty(request, err);
}

bool route_scale(struct http_request *request, struct error *err)
{
    const char *group = NULL;
    int replicas = 0;
    bool restarts;
    return field_require(request->json, "replicas", err) &&
           field_int(request->json, "replicas", 0, 1 << 16, &replicas, err) &&
           field_text(request->json, "group", &group, err) &&
           engine_scale(request->engine, group, replicas, &restarts, err) &&
           http_respond_json(request, 200, json_pack("{sb}", "restarts", restarts), err);
}

bool route_reload_keys(struct http_request *request, struct error *err)
{
    return tenants_load_keys(request->engine, err) && http_respond_empty(request, err);
}

bool route_list_routes(struct http_request *request, struct error *err)
{
    json_t *list = json_array();
    for (const struct route *route = routes; route->path; route++)
        json_list_add(&list, json_pack("[ss]", route->method, route->path));
    return http_respond_json(request, 200, json_pack("{so}", "routes", list), err);
}
