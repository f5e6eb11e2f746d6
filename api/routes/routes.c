#include "api/routes/routes.h"

#include "base/text.h"

#include <string.h>

#define API "/api/v1/"
#define CHECKPOINT API "training_runs/*/checkpoints/*/*"
#define OPENAI "/oai/api/v1/"
#define ANTHROPIC "/anthropic/api/v1/"
#define PROMPT (ROUTE_IO_CHAT | ROUTE_LARGE_BODY)

const struct route routes[] = {
    {"POST", API "retrieve_future", route_retrieve_future, ROUTE_POLL},
    {"POST", API "cancel_future", route_cancel_future, ROUTE_BACKGROUND},
    {"GET", API "healthz", route_health, ROUTE_PUBLIC},
    {"POST", API "client/config", route_client_config},
    {"POST", API "client/dynamic_config", route_dynamic_config, ROUTE_BACKGROUND},
    {"POST", API "telemetry", route_telemetry, ROUTE_RAW_BODY | ROUTE_LARGE_BODY | ROUTE_BACKGROUND},
    {"GET", API "get_server_capabilities", route_capabilities},
    {"POST", API "create_session", route_create_session, ROUTE_IO_SUBMIT},
    {"POST", API "session_heartbeat", route_heartbeat, ROUTE_BACKGROUND},
    {"POST", API "sessions/*/finish", route_finish_session, ROUTE_IO_SUBMIT},

    {"POST", API "create_model", route_create_model, ROUTE_IO_SUBMIT},
    {"POST", API "get_info", route_get_info},
    {"POST", API "forward", route_train, ROUTE_IO_SUBMIT | ROUTE_LARGE_BODY, .parse = route_parse_forward},
    {"POST", API "forward_backward", route_train, ROUTE_IO_SUBMIT | ROUTE_LARGE_BODY,
     .parse = route_parse_forward_backward},
    {"POST", API "optim_step", route_optim_step, ROUTE_IO_SUBMIT},
    {"POST", API "save_weights", route_save_weights, ROUTE_IO_SUBMIT},
    {"POST", API "save_weights_for_sampler", route_save_for_sampler, ROUTE_IO_SUBMIT},
    {"POST", API "save_weights_external", route_save_external, ROUTE_IO_SUBMIT},
    {"POST", API "load_weights", route_load_weights, ROUTE_IO_SUBMIT},
    {"POST", API "weights_info", route_weights_info, ROUTE_IO_SUBMIT},

    {"POST", API "create_sampling_session", route_create_sampler, ROUTE_IO_SUBMIT},
    {"GET", API "samplers/*", route_get_sampler},
    {"POST", API "asample", route_sample, ROUTE_IO_COMPUTE | ROUTE_LARGE_BODY, .parse = route_parse_sample},

    {"POST", OPENAI "chat/completions", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_chat_completion},
    {"POST", OPENAI "completions", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_completion},
    {"GET", OPENAI "models", route_list_models, ROUTE_IO_SLOW},
    {"GET", OPENAI "models/**", route_get_model, ROUTE_IO_SLOW},
    {"POST", "/v1/chat/completions", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_chat_completion},
    {"POST", "/v1/completions", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_completion},
    {"GET", "/v1/models", route_list_models, ROUTE_IO_SLOW},
    {"GET", "/v1/models/**", route_get_model, ROUTE_IO_SLOW},
    {"POST", ANTHROPIC "messages", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_message},
    {"POST", ANTHROPIC "messages/count_tokens", route_count_tokens, PROMPT, .parse = route_parse_token_count},
    {"POST", "/v1/messages", route_reply, PROMPT | ROUTE_REPLY, .parse = route_parse_message},
    {"POST", "/v1/messages/count_tokens", route_count_tokens, PROMPT, .parse = route_parse_token_count},

    {"GET", API "sessions", route_list_sessions, ROUTE_IO_SLOW},
    {"GET", API "sessions/*", route_get_session, ROUTE_IO_SLOW},
    {"POST", API "sessions/search", route_search_sessions, ROUTE_IO_SLOW},
    {"PUT", API "sessions/*/project", route_set_project, ROUTE_IO_SLOW},
    {"GET", API "training_runs", route_list_runs, ROUTE_IO_SLOW},
    {"GET", API "training_runs/*", route_get_run, ROUTE_IO_SLOW},
    {"GET", API "training_runs/*/checkpoints", route_list_run_checkpoints, ROUTE_IO_SLOW},
    {"GET", API "checkpoints", route_list_checkpoints, ROUTE_IO_SLOW},
    {"POST", API "checkpoints/search", route_search_checkpoints, ROUTE_IO_SLOW},
    {"DELETE", CHECKPOINT, route_delete_checkpoint, ROUTE_IO_SLOW},
    {"POST", CHECKPOINT "/publish", route_publish, ROUTE_IO_SLOW},
    {"DELETE", CHECKPOINT "/publish", route_unpublish, ROUTE_IO_SLOW},
    {"PUT", CHECKPOINT "/ttl", route_set_ttl, ROUTE_IO_SLOW},
    {"POST", API "copy_weights", route_copy_weights, ROUTE_IO_SLOW},

    {"GET", CHECKPOINT "/external_weights_urls", route_download_urls, ROUTE_IO_SLOW},
    {"GET", CHECKPOINT "/archive", route_archive_url, ROUTE_IO_SLOW},
    {"GET", "/download/*/*", route_download, ROUTE_PUBLIC | ROUTE_IO_SLOW | ROUTE_TRANSFER, route_begin_download},
    {"POST", API "external_weights_upload_start", route_start_upload, ROUTE_IO_SLOW},
    {"PUT", "/upload/*/*", route_upload_file, ROUTE_PUBLIC | ROUTE_IO_SLOW | ROUTE_TRANSFER, route_begin_upload_file},
    {"POST", API "external_weights_upload_finish", route_finish_upload, ROUTE_IO_SLOW},

    {"GET", API "audit", route_hosted_only},
    {"POST", API "auth/token", route_hosted_only},
    {"GET", API "auth/apikey/me", route_hosted_only},
    {"GET", API "billing/usage/events", route_hosted_only},
    {"GET", API "billing/usage/checkpoints/current", route_hosted_only},
    {"GET", API "sessions/*/trace_export", route_hosted_only},

    {"GET", "/", route_page, ROUTE_PUBLIC},
    {"GET", "/page.css", route_page_css, ROUTE_PUBLIC},
    {"GET", "/page.js", route_page_js, ROUTE_PUBLIC},
    {"GET", "/chat.js", route_chat_js, ROUTE_PUBLIC},
    {"GET", "/status", route_status, ROUTE_IO_COMPUTE},
    {"GET", "/metrics", route_metrics, ROUTE_IO_COMPUTE},

    {"POST", "/admin/stop", route_stop, ROUTE_ADMIN},
    {"POST", "/admin/scale", route_scale, ROUTE_ADMIN},
    {"POST", "/admin/reload_keys", route_reload_keys, ROUTE_ADMIN | ROUTE_IO_SLOW},
    {"GET", "/admin/routes", route_list_routes, ROUTE_ADMIN},
    {0},
};

const char *route_name(const struct route *route)
{
    return route->path + (text_starts_with(route->path, API) ? strlen(API) : 0);
}

/* Returns whether the path fits the pattern. Given an arena, it also copies what each * matched into `parameters`. */
static bool matches(const char *pattern, const char *path, struct arena *arena, const char **parameters)
{
    for (; *pattern; pattern++) {
        bool takes_rest = pattern[0] == '*' && pattern[1] == '*';
        pattern += takes_rest;
        size_t length = *pattern == '*' ? strcspn(path, takes_rest ? "" : "/") : *pattern == *path;
        struct error ignored;
        char *copy = *pattern == '*' && arena ? arena_new(arena, length + 1, 1, &ignored) : NULL;
        if (length == 0 || (*pattern == '*' && arena && !copy))
            return false;
        if (copy)
            *parameters++ = memcpy(copy, path, length);
        path += length;
    }
    return !*path;
}

const struct route *routes_match(const struct route *table, const char *method, const char *path, struct arena *arena,
                                 const char **parameters)
{
    for (const struct route *route = table; route->path; route++)
        if (text_equal(route->method, method) && matches(route->path, path, NULL, NULL))
            return matches(route->path, path, arena, parameters) ? route : NULL;
    return NULL;
}
