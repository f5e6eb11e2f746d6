/* The steps of reading an HTTP request: find its route, check its API key, collect its body and parse it.
 * api/request_context.c decides when each step runs. */
#pragma once

#include "api/http.h"

#include <microhttpd.h>

/* Finds the route, authenticates the tenant, and fills in `request` from the headers. If the request is refused, this
 * sets its response and returns NULL. */
const struct route *receive_headers(struct http_request *request, const struct http_backend *backend,
                                    struct MHD_Connection *connection, const char *method, const char *url, bool tls);

/* Returns how many bytes the body may have as it arrives, before any decompression: its Content-Length, or the route's
 * limit if it is chunked. */
size_t receive_body_memory(const struct http_request *request, struct MHD_Connection *connection);

/* Opens the file of an upload. Does nothing for any other request. */
bool receive_body_begin(struct http_request *request, struct error *err);

/* Appends to the body, or to the upload's file. */
bool receive_body_part(struct http_request *request, const char *data, size_t size, struct error *err);

/* Decompresses the body if it is zstd, parses it if it is JSON, and calls the route's `parse`. */
bool receive_body_end(struct http_request *request, struct MHD_Connection *connection, const struct route *route,
                      struct error *err);

/* Frees the body and all that was parsed from it, and gives that memory back to the system. An upload that has not been
 * committed is discarded. It may be called again. */
void receive_free_body(struct http_request *request);
