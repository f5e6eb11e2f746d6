/* The routes, and their handlers. */
#pragma once

#include "api/exchange.h"

enum route_flags {
    ROUTE_PUBLIC = 1, /* needs no key */
    ROUTE_DISK = 2,   /* waits for the disk, so it is kept off the threads that serve connections */
    ROUTE_SLOW = 4,   /* the same, and off the one that takes submissions too */
    ROUTE_RAW = 8,    /* its body is not parsed as JSON */
    ROUTE_LARGE = 16, /* its body may hold many tokens */
    ROUTE_ADMIN = 32,
};

struct route {
    const char *method;
    const char *path; /* a * stands for one segment */
    route_handler *handle;
    unsigned flags;
    route_handler *begin; /* before the body is read; may be NULL */
};

/* NULL if there is none. */
const struct route *routes_match(const char *method, const char *path, struct arena *arena, const char **parameters);

/* Ends with one that has no path. */
extern const struct route routes[];

/* service.c */
route_handler route_health, route_client_config, route_nothing, route_telemetry, route_capabilities;
route_handler route_dynamic_config, route_hosted_only;
/* sessions.c */
route_handler route_create_session, route_heartbeat, route_finish_session, route_set_project;

/* training.c */
route_handler route_create_model, route_get_info, route_forward, route_forward_backward, route_optim_step;
route_handler route_save_weights, route_save_for_sampler, route_save_external, route_load_weights, route_weights_info;

/* sampling.c */
route_handler route_create_sampler, route_get_sampler, route_sample;

/* futures.c */
route_handler route_retrieve_future, route_cancel_future;

/* admin.c */
route_handler route_stop, route_scale, route_reload_keys, route_list_routes;
/* watching.c */
route_handler route_status, route_metrics, route_page, route_page_style, route_page_script;

/* listings.c */
route_handler route_list_sessions, route_get_session, route_search_sessions, route_list_runs, route_get_run;
route_handler route_list_checkpoints, route_list_runs_checkpoints, route_search_checkpoints;

/* checkpoints.c */
route_handler route_delete_checkpoint, route_publish, route_unpublish, route_set_ttl, route_copy;

/* files.c */
route_handler route_file_urls, route_archive_url, route_download;
route_handler route_start_upload, route_begin_upload_file, route_upload_file, route_finish_upload;

/* Of a route whose stars are a run, a kind and a name. */
void route_checkpoint_path(const struct exchange *exchange, char out[CHECKPOINT_PATH_SIZE]);

/* The fields that several routes have. */
bool route_read_lora(const json_t *body, struct lora_config *lora, struct error *err);
bool route_read_ttl(const json_t *body, int64_t *lifetime, struct error *err);
