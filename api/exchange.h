/* One HTTP request and its response, as a route's handler sees them. */
#pragma once

#include "base/file.h"
#include "base/memory.h"
#include "base/stream.h"
#include "engine/head/engine.h"

#include <jansson.h>

#define JSON_TYPE "application/json"
#define PROTOBUF_TYPE "application/x-protobuf"
#define MAX_PARAMETERS 3

/* What the rest of the program lends the API. */
struct service {
    struct engine *engine;
    void (*request_stop)(void);             /* must return at once */
    json_t *(*describe_job)(void *context); /* its ranks and replicas; NULL if memory runs out */
    void *context;
};

struct exchange {
    const struct service *service;
    struct engine *engine;
    struct tenant *tenant;                  /* NULL on a route that needs no key */
    const char *parameters[MAX_PARAMETERS]; /* what the route's stars stood for */
    char base_url[320];                     /* as the client knows the server */
    struct buffer body;
    const json_t *json; /* the body, or without one the query, unless the route reads it raw */
    const char *idempotency_key;
    bool is_protobuf, accepts_protobuf;
    struct arena arena; /* lasts as long as the exchange */

    /* A route that begins before its body has come may have that written to a file. */
    struct atomic_file *upload;
    size_t largest_body;

    unsigned status; /* 0 until there is a response */
    const char *content_type;
    struct buffer response;
    struct stream *download; /* instead of that */
    const char *location;

    /* Instead of responding, a handler may ask to be called again: on the thread that may wait for the disk, or when a
     * future has finished or been waited for long enough. Each can be had once. */
    bool wants_disk, has_disk;
    const char *awaited;
    double patience;
    bool has_waited;
};

/* A handler that fails is answered with the error, under the status for its kind. */
typedef bool route_handler(struct exchange *exchange, struct error *err);

/* Takes ownership of `json`, which is NULL if making it ran out of memory. */
bool exchange_respond(struct exchange *exchange, unsigned status, json_t *json, struct error *err);
bool exchange_respond_detail(struct exchange *exchange, unsigned status, const char *detail, struct error *err);
bool exchange_respond_future(struct exchange *exchange, const struct future_id *future, struct error *err);

/* A string that the body must have. */
const char *exchange_text(const struct exchange *exchange, const char *key, struct error *err);

/* What the body's user_metadata asks for under "resources", as JSON text, or NULL. */
bool exchange_resources(struct exchange *exchange, const char **out, struct error *err);

void exchange_respond_error(struct exchange *exchange, const struct error *error);
