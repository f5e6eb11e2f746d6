#include "api/signed_url.h"

#include "base/secret.h"
#include "base/text.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BASE64_VARIANT sodium_base64_VARIANT_URLSAFE_NO_PADDING
#define TOKEN_SIZE (2 * (size_t)SIGNED_SUBJECT_SIZE)

/* Appends a text in base64, and a dot. */
static void append_part(char token[TOKEN_SIZE], const char *text)
{
    char encoded[sodium_base64_ENCODED_LEN(SIGNED_SUBJECT_SIZE, BASE64_VARIANT)];
    sodium_bin2base64(encoded, sizeof encoded, (const uint8_t *)text, strnlen(text, SIGNED_SUBJECT_SIZE - 1),
                      BASE64_VARIANT);
    text_append(token, TOKEN_SIZE, "%s.", encoded);
}

/* Decodes the part that follows the dot at `dot`, and returns where it ends. A part that is invalid reads as empty. */
static const char *read_part(const char *dot, char *out, size_t size)
{
    const char *start = dot + (*dot == '.');
    size_t encoded_length = strcspn(start, "."), length = 0;
    if (sodium_base642bin((uint8_t *)out, size - 1, start, encoded_length, NULL, &length, NULL, BASE64_VARIANT) != 0)
        length = 0;
    out[length] = '\0';
    return start + encoded_length;
}

/* The signing key is derived from the administrator's key, so URLs stay valid across a restart. */
static void make_token(const struct http_request *request, const char *purpose, const char *tenant, const char *subject,
                       long long expires, char token[TOKEN_SIZE])
{
    text_format(token, TOKEN_SIZE, "%lld.", expires);
    append_part(token, tenant);
    append_part(token, subject);
    struct secret_text key = secret_hash(purpose, store_admin_key(engine_store(request->engine)));
    text_append(token, TOKEN_SIZE, "%s", secret_hash(token, key.text).text);
}

const char *signed_url_make(struct http_request *request, const char *purpose, const char *subject, int64_t expires,
                            const char *name, struct error *err)
{
    char token[TOKEN_SIZE], url[2 * TOKEN_SIZE];
    make_token(request, purpose, request->tenant->name, subject, expires, token);
    text_format(url, sizeof url, "%s/%s/%s/%s", request->base_url, purpose, token, name);
    return arena_copy_text(&request->arena, url, err);
}

bool signed_url_check(struct http_request *request, const char *purpose, const char *token,
                      char subject[SIGNED_SUBJECT_SIZE], struct error *err)
{
    char *rest, tenant[TENANT_NAME_SIZE], expected[TOKEN_SIZE];
    long long expires = strtoll(token, &rest, 10);
    read_part(read_part(rest, tenant, sizeof tenant), subject, SIGNED_SUBJECT_SIZE);
    make_token(request, purpose, tenant, subject, expires, expected);
    if (!secret_matches(token, expected) || time(NULL) > expires)
        return fail(err, ERROR_NOT_FOUND, "this link has expired, or is not one that this server gave out");
    request->tenant = tenants_get(request->engine, tenant, err);
    return request->tenant != NULL;
}
