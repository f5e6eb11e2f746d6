/* Cryptographically secure random values for keys, ids and seeds, and the comparison and hashing of secrets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct secret_text {
    char text[65];
};

/* Returns `bytes` random bytes, at most 32, in hexadecimal. Use it as secret_hex(n).text. */
struct secret_text secret_hex(size_t bytes);
uint64_t secret_number(void);

/* Compares two strings in a time that does not depend on where they differ. */
bool secret_matches(const char *given, const char *secret);

/* Returns the BLAKE2b-256 hash of `text` in hexadecimal. `key` may be NULL; with a key, the hash is a MAC. */
struct secret_text secret_hash(const char *text, const char *key);
