#include "api/links.h"

#include "base/secret.h"
#include "base/text.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define VARIANT sodium_base64_VARIANT_URLSAFE_NO_PADDING
#define TOKEN_SIZE (2 * (size_t)LINK_SUBJECT_SIZE)

static void sign(const struct exchange *exchange, const char *purpose, const char *subject, long long expires,
                 char token[TOKEN_SIZE])
{
    char encoded[sodium_base64_ENCODED_LEN(LINK_SUBJECT_SIZE, VARIANT)];
    sodium_bin2base64(encoded, sizeof encoded, (const uint8_t *)subject, strnlen(subject, LINK_SUBJECT_SIZE - 1),
                      VARIANT);
    text_format(token, TOKEN_SIZE, "%lld.%s.", expires, encoded);
    struct secret_text key = secret_hash(purpose, store_admin_key(engine_store(exchange->engine)));
    text_append(token, TOKEN_SIZE, "%s", secret_hash(token, key.text).text);
}

const char *links_make(struct exchange *exchange, const char *purpose, const char *subject, int64_t expires,
                       const char *name, struct error *err)
{
    char token[TOKEN_SIZE], url[2 * TOKEN_SIZE];
    sign(exchange, purpose, subject, expires, token);
    text_format(url, sizeof url, "%s/%s/%s/%s", exchange->base_url, purpose, token, name);
    return arena_copy_text(&exchange->arena, url, err);
}

bool links_check(const struct exchange *exchange, const char *purpose, const char *token,
                 char subject[LINK_SUBJECT_SIZE], struct error *err)
{
    char *rest, expected[TOKEN_SIZE];
    long long expires = strtoll(token, &rest, 10);
    size_t length = 0;
    if (*rest++ != '.' || sodium_base642bin((uint8_t *)subject, LINK_SUBJECT_SIZE - 1, rest, strcspn(rest, "."), NULL,
                                            &length, NULL, VARIANT) != 0)
        length = 0;
    subject[length] = '\0';
    sign(exchange, purpose, subject, expires, expected);
    return (secret_matches(token, expected) && time(NULL) <= expires) ||
           fail(err, ERROR_NOT_FOUND, "this link has expired, or is not one that this server gave out");
}
