#include "api/signed_url.h"

#include "base/secret.h"
#include "base/text.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BASE64_VARIANT sodium_base64_VARIANT_URLSAFE_NO_PADDING
#define TOKEN_SIZE (2 * (size_t)SIGNED_SUBJECT_SIZE)

/* The signing key is derived from the administrator's key, so URLs stay valid across a restart. */
static void make_token(const struct http_request *request, const char *purpose, const char *subject, long long expires,
                       char token[TOKEN_SIZE])
{
    char encoded[sodium_base64_ENCODED_LEN(SIGNED_SUBJECT_SIZE, BASE64_VARIANT)];
    sodium_bin2base64(encoded, sizeof encoded, (const uint8_t *)subject, strnlen(subject, SIGNED_SUBJECT_SIZE - 1),
                      BASE64_VARIANT);
    text_format(token, TOKEN_SIZE, "%lld.%s.", expires, encoded);
    struct secret_text key = secret_hash(purpose, store_admin_key(engine_store(request->engine)));
    text_append(token, TOKEN_SIZE, "%s", secret_hash(token, key.text).text);
}

const char *signed_url_make(struct http_request *request, const char *purpose, const char *subject, int64_t expires,
                            const char *name, struct error *err)
{
    char token[TOKEN_SIZE], url[2 * TOKEN_SIZE];
    make_token(request, purpose, subject, expires, token);
    text_format(url, sizeof url, "%s/%s/%s/%s", request->base_url, purpose, token, name);
    return arena_copy_text(&request->arena, url, err);
}

bool signed_url_check(const struct http_request *request, const char *purpose, const char *token,
                      char subject[SIGNED_SUBJECT_SIZE], struct error *err)
{
    char *rest, expected[TOKEN_SIZE];
    long long expires = strtoll(token, &rest, 10);
    size_t length = 0;
    if (*rest++ != '.' || sodium_base642bin((uint8_t *)subject, SIGNED_SUBJECT_SIZE - 1, rest, strcspn(rest, "."), NULL,
                                            &length, NULL, BASE64_VARIANT) != 0)
        length = 0;
    subject[length] = '\0';
    make_token(request, purpose, subject, expires, expected);
    return (secret_matches(token, expected) && time(NULL) <= expires) ||
           fail(err, ERROR_NOT_FOUND, "this link has expired, or is not one that this server gave out");
}
