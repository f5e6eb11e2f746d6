#include "base/secret.h"

#include <sodium.h>
#include <string.h>

struct secret_text secret_hex(size_t bytes)
{
    struct secret_text secret;
    unsigned char random[sizeof secret.text / 2];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(secret.text, sizeof secret.text, random, bytes < sizeof random ? bytes : sizeof random);
    return secret;
}

uint64_t secret_number(void)
{
    uint64_t number;
    randombytes_buf(&number, sizeof number);
    return number;
}

bool secret_matches(const char *given, const char *secret)
{
    return strlen(given) == strlen(secret) && sodium_memcmp(given, secret, strlen(secret)) == 0;
}

struct secret_text secret_hash(const char *text, const char *key)
{
    uint8_t hash[32];
    struct secret_text out;
    crypto_generichash(hash, sizeof hash, (const uint8_t *)text, strlen(text), (const uint8_t *)key,
                       key ? strnlen(key, crypto_generichash_KEYBYTES_MAX) : 0);
    sodium_bin2hex(out.text, sizeof out.text, hash, sizeof hash);
    return out;
}
