/* The steps of reading an HTTP request: find its route, check its API key, collect its body and parse it. api/http.c
 * decides when each step runs. */
#pragma once

#include "api/http.h"

#include <microhttpd.h>

/* Finds the route, authenticates the tenant, and fills in `request` from the headers. If the request is refused, this
 * sets its response and returns NULL. */
const struct route *receive_headers(struct http_request *request, const struct http_backend *backend,
                                    struct MHD_Connection *connection, const char *method, const char *url, bool tls);

/* Returns how many bytes of memory the body may take as it arrives, before any decompression: its Content-Length, or
 * the route's limit if it has none. Returns 0 for a body that is written to a file. */
size_t receive_body_memory(const struct http_request *request, struct MHD_Connection *connection);

/* Appends to the body, or to the upload's file. On failure it frees the body. */
bool receive_body_part(struct http_request *request, const char *data, size_t size, struct error *err);

/* Decompresses the body if it is zstd. If the route takes JSON, parses it into `json`, which the caller frees. */
bool receive_body_end(struct http_request *request, struct MHD_Connection *connection, const struct route *route,
                      json_t **json, struct error *err);
