#include "api/intake.h"

#include "api/codec/fields.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#define LARGEST_DATA (64 * MIB) /* for routes that carry tokens */
#define LARGEST_OTHER_BODY MIB

static const char *header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static bool header_mentions(struct MHD_Connection *connection, const char *name, const char *word)
{
    return header(connection, name) && strcasestr(header(connection, name), word);
}

static bool fail_too_large(const struct exchange *exchange, struct error *err)
{
    return fail(err, ERROR_USER, "the body is larger than %s", text_size((double)exchange->largest_body).text);
}

static size_t declared_size(struct MHD_Connection *connection)
{
    const char *length = header(connection, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool read_headers(struct exchange *exchange, struct MHD_Connection *connection, const struct route *route,
                         bool tls, struct error *err)
{
    const char *host = header(connection, MHD_HTTP_HEADER_HOST);
    tls = tls || header_mentions(connection, "X-Forwarded-Proto", "https");
    text_format(exchange->base_url, sizeof exchange->base_url, "http%s://%s", tls ? "s" : "",
                host ? host : "localhost");
    text_sanitize(exchange->base_url);
    exchange->idempotency_key = header(connection, "X-Idempotency-Key");
    exchange->wants_disk = route->flags & (ROUTE_DISK | ROUTE_SLOW);
    exchange->is_protobuf = header_mentions(connection, MHD_HTTP_HEADER_CONTENT_TYPE, PROTOBUF_TYPE);
    exchange->accepts_protobuf = header_mentions(connection, MHD_HTTP_HEADER_ACCEPT, PROTOBUF_TYPE);
    exchange->largest_body = route->flags & ROUTE_LARGE ? LARGEST_DATA : LARGEST_OTHER_BODY;
    return (!route->begin || route->begin(exchange, err)) &&
           (declared_size(connection) <= exchange->largest_body || fail_too_large(exchange, err));
}

/* The SDK sends the first, and Prometheus the second. */
static const char *key_of(struct MHD_Connection *connection)
{
    const char *key = header(connection, "X-API-Key"), *credentials = header(connection, MHD_HTTP_HEADER_AUTHORIZATION);
    return !key && credentials && text_starts_with(credentials, "Bearer ") ? strchr(credentials, ' ') + 1 : key;
}

const struct route *intake_admit(struct exchange *exchange, struct MHD_Connection *connection, const char *method,
                                 const char *url, bool tls)
{
    struct error err = {ERROR_SERVER, "out of memory"};
    const char *key = key_of(connection);
    const struct route *route = routes_match(method, url, &exchange->arena, exchange->parameters);
    bool is_public = route && route->flags & ROUTE_PUBLIC, ok;
    exchange->tenant = key && !is_public ? tenants_authenticate(exchange->engine, key) : NULL;
    if (!is_public && !exchange->tenant)
        ok = exchange_respond_detail(
            exchange, 401, "the API key is missing or wrong: source the env file in the server's state directory",
            &err);
    else if (!route)
        ok = fail(&err, ERROR_NOT_FOUND, "%.10s %.200s is not supported by this server", method, url);
    else if (route->flags & ROUTE_ADMIN && !(exchange->tenant && exchange->tenant->is_admin))
        ok = exchange_respond_detail(exchange, 403, "this takes the administrator's key", &err);
    else
        ok = read_headers(exchange, connection, route, tls, &err);
    if (!ok)
        exchange_respond_error(exchange, &err);
    /* Not the URL itself, which may be a signed one. */
    log_debug("%.10s %s from %s", method, route ? route->path : "(no such route)",
              exchange->tenant ? exchange->tenant->name : "(no key)");
    return route;
}

size_t intake_expected_size(const struct exchange *exchange, struct MHD_Connection *connection)
{
    if (exchange->status || exchange->upload)
        return 0;
    return declared_size(connection) ? declared_size(connection) : exchange->largest_body;
}

void intake_add(struct exchange *exchange, const char *data, size_t size)
{
    struct error err;
    if (exchange->status)
        return;
    bool fits = exchange->body.size + size <= exchange->largest_body || fail_too_large(exchange, &err);
    if (fits && (exchange->upload ? atomic_file_write(exchange->upload, data, size, &err)
                                  : buffer_append(&exchange->body, data, size, &err))) {
        exchange->body.size += exchange->upload ? size : 0;
        return;
    }
    exchange_respond_error(exchange, &err);
    buffer_free(&exchange->body);
}

static bool decompress(struct exchange *exchange, struct error *err)
{
    ZSTD_DStream *stream = ZSTD_createDStream();
    ZSTD_inBuffer in = {exchange->body.data, exchange->body.size};
    struct buffer plain = {0};
    bool ok = stream || fail(err, ERROR_SERVER, "out of memory");
    for (size_t missing = 1; ok && (missing > 0 || in.pos < in.size);) {
        char chunk[64 * KIB];
        ZSTD_outBuffer out = {chunk, sizeof chunk};
        missing = ZSTD_decompressStream(stream, &out, &in);
        if (ZSTD_isError(missing) || (missing > 0 && in.pos == in.size && out.pos < out.size))
            ok = fail(err, ERROR_USER, "the body is not a whole zstd stream");
        ok = ok && (plain.size + out.pos <= exchange->largest_body || fail_too_large(exchange, err)) &&
             buffer_append(&plain, chunk, out.pos, err);
    }
    ZSTD_freeDStream(stream);
    buffer_free(&exchange->body);
    exchange->body = plain;
    return ok;
}

/* What looks like a whole number becomes one, unless it is an id. */
static enum MHD_Result add_argument(void *query, enum MHD_ValueKind kind, const char *key, const char *value)
{
    (void)kind;
    char *end = NULL;
    long long number = value ? strtoll(value, &end, 10) : 0;
    json_object_set_new(query, key,
                        end && end != value && !*end && !text_ends_with(key, "_id") ? json_integer(number)
                                                                                    : json_string(value));
    return MHD_YES;
}

bool intake_finish(struct exchange *exchange, struct MHD_Connection *connection, const struct route *route,
                   json_t **json, struct error *err)
{
    if (!exchange->upload && header_mentions(connection, MHD_HTTP_HEADER_CONTENT_ENCODING, "zstd") &&
        !decompress(exchange, err))
        return false;
    if (exchange->upload || exchange->is_protobuf || route->flags & ROUTE_RAW)
        return true;
    *json = fields_parse(&exchange->body, err);
    if (*json && exchange->body.size == 0)
        MHD_get_connection_values(connection, MHD_GET_ARGUMENT_KIND, add_argument, *json);
    return *json != NULL;
}
