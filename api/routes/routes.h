/* The table of routes, and the handlers that it names. */
#pragma once

#include "api/http_request.h"

/* A handler runs on an HTTP thread, where it must be quick and must not wait, unless its route names an I/O queue. Each
 * key has one queue of each kind, which handles its requests one at a time, in the order in which their bodies ended. A
 * request whose body is compressed or more than a few KiB goes to the queue of ROUTE_IO_COMPUTE if it names no other.
 */
enum route_flags {
    ROUTE_PUBLIC = 1,       /* needs no API key, and takes no body unless its `begin` allows one */
    ROUTE_ADMIN = 2,        /* needs the administrator's key */
    ROUTE_IO_COMPUTE = 4,   /* the queue for work that takes processor time, but never waits for the disk */
    ROUTE_IO_SUBMIT = 8,    /* the queue for submissions; a key's handlers run one at a time */
    ROUTE_IO_SLOW = 16,     /* the queue for other disk work, where it cannot delay a submission */
    ROUTE_RAW_BODY = 32,    /* its body is neither decompressed nor parsed */
    ROUTE_LARGE_BODY = 64,  /* its body may hold many tokens, and has higher limits */
    ROUTE_TRANSFER = 128,   /* uploads or downloads a file */
    ROUTE_POLL = 256,       /* waits for a future, and responds with its result */
    ROUTE_BACKGROUND = 512, /* the SDK calls it by itself, and no call of the user fails with it */
    ROUTE_IO_CHAT = 1024,   /* the queue for making prompts of text, which may wait for the disk and take seconds */
    ROUTE_REPLY = 2048,     /* waits for samples, which are cancelled if the client hangs up: see api/chat/reply.h */
};

struct route {
    const char *method;
    const char *path;      /* a * matches one non-empty component, and ** all the rest */
    route_handler *handle; /* called when the whole body has arrived */
    unsigned flags;
    route_handler *begin; /* called on the HTTP thread before the body is read; may be NULL */
    route_handler *parse; /* called before `handle` and outside engine_enter, for slow parsing; may be NULL */
};

/* The server's routes. The last entry has a NULL path. */
extern const struct route routes[];

/* Returns the first route of the table that matches, or NULL if none does or memory runs out. The text that each *
 * matched is copied into the arena and listed in `parameters`. */
const struct route *routes_match(const struct route *table, const char *method, const char *path, struct arena *arena,
                                 const char **parameters);

/* Returns the route's path without the API's prefix, such as "optim_step". */
const char *route_name(const struct route *route);

/* server.c */
route_handler route_health, route_client_config, route_telemetry;
route_handler route_dynamic_config, route_hosted_only;

/* sessions.c */
route_handler route_create_session, route_heartbeat, route_finish_session, route_set_project;

/* training.c */
route_handler route_create_model, route_get_info, route_parse_forward, route_parse_forward_backward, route_train;
route_handler route_optim_step;
route_handler route_save_weights, route_save_for_sampler, route_save_external, route_load_weights, route_weights_info;

/* sampling.c */
route_handler route_create_sampler, route_get_sampler, route_parse_sample, route_sample;

/* chat.c */
route_handler route_parse_chat_completion, route_parse_completion, route_parse_message, route_reply;
route_handler route_parse_token_count, route_count_tokens;

/* models.c */
route_handler route_capabilities, route_list_models, route_get_model;

/* futures.c */
route_handler route_retrieve_future, route_cancel_future;

/* admin.c */
route_handler route_stop, route_scale, route_reload_keys, route_list_routes;

/* status.c */
route_handler route_status, route_metrics, route_page, route_page_css, route_page_js, route_chat_js;

/* listings.c */
route_handler route_list_sessions, route_get_session, route_search_sessions, route_list_runs, route_get_run;
route_handler route_list_checkpoints, route_list_run_checkpoints, route_search_checkpoints;

/* checkpoints.c */
route_handler route_delete_checkpoint, route_publish, route_unpublish, route_set_ttl, route_copy_weights;

/* downloads.c */
route_handler route_download_urls, route_archive_url, route_begin_download, route_download;

/* uploads.c */
route_handler route_start_upload, route_begin_upload_file, route_upload_file, route_finish_upload;

/* Builds tinker://RUN/FOLDER/NAME from the three path parameters of a checkpoint's route. */
void route_checkpoint_path(const struct http_request *request, char out[CHECKPOINT_PATH_SIZE]);

/* These read the fields "lora_config" and "ttl_seconds", which several routes take. */
bool route_read_lora(const json_t *body, struct lora_config *lora, struct error *err);
bool route_read_ttl(const json_t *body, int64_t *lifetime, struct error *err);
