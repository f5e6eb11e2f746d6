/* The routes, and their handlers. */
#pragma once

#include "api/exchange.h"

enum route_flags {
    ROUTE_PUBLIC = 1, /* needs no key */
    ROUTE_DISK = 2,   /* waits for the disk, so it is kept off the threads that serve connections */
    ROUTE_RAW = 4,    /* its body is not parsed as JSON */
};

struct route {
    const char *method;
    const char *path; /* a * stands for one segment */
    route_handler *handle;
    unsigned flags;
};

/* NULL if there is none. */
const struct route *routes_match(const char *method, const char *path, char parameter[ID_SIZE]);

/* service.c */
route_handler route_health, route_client_config, route_nothing, route_telemetry, route_capabilities;
route_handler route_create_session, route_heartbeat, route_finish_session;

/* training.c */
route_handler route_create_model, route_get_info, route_forward_backward, route_optim_step;
route_handler route_save_weights, route_save_for_sampler, route_load_weights, route_weights_info;

/* sampling.c */
route_handler route_create_sampler, route_get_sampler, route_sample;

/* futures.c */
route_handler route_retrieve_future;

/* admin.c */
route_handler route_stop, route_status, route_scale;
