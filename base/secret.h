/* Values that cannot be guessed, for keys, ids and fresh seeds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct secret_text {
    char text[65];
};

/* Up to 32 random bytes, in hexadecimal. Use as secret_hex(n).text. */
struct secret_text secret_hex(size_t bytes);
uint64_t secret_number(void);

/* Takes the same time wherever the two differ. */
bool secret_matches(const char *given, const char *secret);

/* BLAKE2b-256 of the text, in hexadecimal. With a key it is a signature. */
struct secret_text secret_hash(const char *text, const char *key);
