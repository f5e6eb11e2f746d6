#include "api/receive.h"

#include "api/codec/fields.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#define MAX_BODY_SIZE MIB
#define MAX_LARGE_BODY_SIZE (64 * MIB) /* for routes with ROUTE_LARGE_BODY */

static const char *header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static bool header_contains(struct MHD_Connection *connection, const char *name, const char *word)
{
    return header(connection, name) && strcasestr(header(connection, name), word);
}

static bool fail_too_large(const struct http_request *request, struct error *err)
{
    return fail(err, ERROR_USER, "the body is larger than %s", text_size((double)request->max_body_size).text);
}

/* Returns the Content-Length, or 0 if there is none. */
static size_t declared_size(struct MHD_Connection *connection)
{
    const char *length = header(connection, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

/* Fills in an authorized request from its headers, calls the route's `begin`, and checks the Content-Length. */
static bool accept_request(struct http_request *request, struct MHD_Connection *connection, const struct route *route,
                           bool tls, struct error *err)
{
    const char *host = header(connection, MHD_HTTP_HEADER_HOST);
    tls = tls || header_contains(connection, "X-Forwarded-Proto", "https");
    text_format(request->base_url, sizeof request->base_url, "http%s://%s", tls ? "s" : "", host ? host : "localhost");
    text_sanitize(request->base_url);
    request->idempotency_key = header(connection, "X-Idempotency-Key");
    request->is_protobuf = header_contains(connection, MHD_HTTP_HEADER_CONTENT_TYPE, PROTOBUF_TYPE);
    request->accepts_protobuf = header_contains(connection, MHD_HTTP_HEADER_ACCEPT, PROTOBUF_TYPE);
    request->max_body_size = route->flags & ROUTE_LARGE_BODY ? MAX_LARGE_BODY_SIZE : MAX_BODY_SIZE;
    return (!route->begin || route->begin(request, err)) &&
           (declared_size(connection) <= request->max_body_size || fail_too_large(request, err));
}

/* The SDK sends its key as X-API-Key, and Prometheus as a bearer token. */
static const char *api_key_of(struct MHD_Connection *connection)
{
    const char *key = header(connection, "X-API-Key"), *credentials = header(connection, MHD_HTTP_HEADER_AUTHORIZATION);
    return !key && credentials && text_starts_with(credentials, "Bearer ") ? strchr(credentials, ' ') + 1 : key;
}

const struct route *receive_headers(struct http_request *request, const struct http_backend *backend,
                                    struct MHD_Connection *connection, const char *method, const char *url, bool tls)
{
    struct error err = {ERROR_SERVER, "out of memory"};
    const char *key = api_key_of(connection);
    const struct route *route = routes_match(backend->routes, method, url, &request->arena, request->path_parameters);
    bool is_public = route && route->flags & ROUTE_PUBLIC, ok;
    request->tenant = key && !is_public ? backend->authenticate(request->engine, key) : NULL;
    if (!is_public && !request->tenant)
        ok = http_respond_detail(request, 401,
                                 "the API key is missing or wrong: set TINKER_API_KEY to a key that `tinkerd key add` "
                                 "made in this server's state directory, or as the administrator source the env file "
                                 "there",
                                 &err);
    else if (!route)
        ok = fail(&err, ERROR_NOT_FOUND, "%.10s %.200s is not supported by this server", method, url);
    else if (route->flags & ROUTE_ADMIN && !(request->tenant && request->tenant->is_admin))
        ok = http_respond_detail(request, 403, "this takes the administrator's key", &err);
    else
        ok = accept_request(request, connection, route, tls, &err);
    if (!ok)
        http_respond_error(request, &err);
    /* The log shows the route's pattern and not the URL, because a signed URL is a credential. */
    log_debug("%.10s %s from %s", method, route ? route->path : "(no such route)",
              request->tenant ? request->tenant->name : "(no key)");
    return request->status ? NULL : route;
}

size_t receive_body_memory(const struct http_request *request, struct MHD_Connection *connection)
{
    if (request->upload)
        return 0;
    return declared_size(connection) ? declared_size(connection) : request->max_body_size;
}

bool receive_body_part(struct http_request *request, const char *data, size_t size, struct error *err)
{
    bool ok = (request->body.size + size <= request->max_body_size || fail_too_large(request, err)) &&
              (request->upload ? atomic_file_write(request->upload, data, size, err)
                               : buffer_append(&request->body, data, size, err));
    if (!ok)
        buffer_free(&request->body);
    else if (request->upload)
        request->body.size += size;
    return ok;
}

static bool decompress(struct http_request *request, struct error *err)
{
    ZSTD_DStream *stream = ZSTD_createDStream();
    ZSTD_inBuffer in = {request->body.data, request->body.size};
    struct buffer plain = {0};
    bool ok = stream || fail(err, ERROR_SERVER, "out of memory");
    /* ZSTD_decompressStream returns 0 at the end of a frame, and more while the frame is incomplete. */
    for (size_t missing = 1; ok && (missing > 0 || in.pos < in.size);) {
        char chunk[64 * KIB];
        ZSTD_outBuffer out = {chunk, sizeof chunk};
        missing = ZSTD_decompressStream(stream, &out, &in);
        if (ZSTD_isError(missing) || (missing > 0 && in.pos == in.size && out.pos < out.size))
            ok = fail(err, ERROR_USER, "the body is not a whole zstd stream");
        ok = ok && (plain.size + out.pos <= request->max_body_size || fail_too_large(request, err)) &&
             buffer_append(&plain, chunk, out.pos, err);
    }
    ZSTD_freeDStream(stream);
    buffer_free(&request->body);
    request->body = plain;
    return ok;
}

/* Adds one argument of the query to a JSON object. A value that reads as an integer becomes one, unless its key ends in
 * "_id". */
static enum MHD_Result add_query_argument(void *query, enum MHD_ValueKind kind, const char *key, const char *value)
{
    (void)kind;
    char *end = NULL;
    long long number = value ? strtoll(value, &end, 10) : 0;
    json_object_set_new(query, key,
                        end && end != value && !*end && !text_ends_with(key, "_id") ? json_integer(number)
                                                                                    : json_string(value));
    return MHD_YES;
}

bool receive_body_end(struct http_request *request, struct MHD_Connection *connection, const struct route *route,
                      json_t **json, struct error *err)
{
    if (!request->upload && header_contains(connection, MHD_HTTP_HEADER_CONTENT_ENCODING, "zstd") &&
        !decompress(request, err))
        return false;
    if (request->upload || request->is_protobuf || route->flags & ROUTE_RAW_BODY)
        return true;
    *json = fields_parse(&request->body, err);
    if (*json && request->body.size == 0)
        MHD_get_connection_values(connection, MHD_GET_ARGUMENT_KIND, add_query_argument, *json);
    return *json != NULL;
}
