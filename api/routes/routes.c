#include "api/routes/routes.h"

#include "base/text.h"

#define API "/api/v1/"

static const struct route routes[] = {
    {"POST", API "retrieve_future", route_retrieve_future, 0},
    {"GET", API "healthz", route_health, ROUTE_PUBLIC},
    {"POST", API "client/config", route_client_config, 0},
    {"POST", API "client/dynamic_config", route_nothing, 0},
    {"POST", API "telemetry", route_telemetry, ROUTE_RAW},
    {"GET", API "get_server_capabilities", route_capabilities, 0},
    {"POST", API "create_session", route_create_session, ROUTE_DISK},
    {"POST", API "session_heartbeat", route_heartbeat, 0},
    {"POST", API "sessions/*/finish", route_finish_session, ROUTE_DISK},

    {"POST", API "create_model", route_create_model, ROUTE_DISK},
    {"POST", API "get_info", route_get_info, 0},
    {"POST", API "forward_backward", route_forward_backward, ROUTE_DISK | ROUTE_RAW},
    {"POST", API "optim_step", route_optim_step, ROUTE_DISK},
    {"POST", API "save_weights", route_save_weights, ROUTE_DISK},
    {"POST", API "save_weights_for_sampler", route_save_for_sampler, ROUTE_DISK},
    {"POST", API "load_weights", route_load_weights, ROUTE_DISK},
    {"POST", API "weights_info", route_weights_info, ROUTE_DISK},

    {"POST", API "create_sampling_session", route_create_sampler, ROUTE_DISK},
    {"GET", API "samplers/*", route_get_sampler, 0},
    {"POST", API "asample", route_sample, 0},

    {"POST", "/admin/stop", route_stop, 0},
    {"GET", "/admin/status", route_status, 0},
    {"POST", "/admin/scale", route_scale, 0},
};

static bool matches(const char *pattern, const char *path, char parameter[ID_SIZE])
{
    const char *star = strchr(pattern, '*');
    if (!star)
        return text_equal(pattern, path);
    size_t start = (size_t)(star - pattern);
    if (strncmp(pattern, path, start) != 0)
        return false;
    size_t length = strcspn(path + start, "/");
    return text_equal(star + 1, path + start + length) &&
           text_format(parameter, ID_SIZE, "%.*s", (int)length, path + start);
}

const struct route *routes_match(const char *method, const char *path, char parameter[ID_SIZE])
{
    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++)
        if (text_equal(route->method, method) && matches(route->path, path, parameter))
            return route;
    return NULL;
}
