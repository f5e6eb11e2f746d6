/* String helpers, most of them for arrays of a fixed size. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* These three always NUL-terminate `out`, and return false if the text was truncated. */
bool text_copy(char *out, size_t size, const char *text);
bool text_format(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);
bool text_append(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);

bool text_equal(const char *a, const char *b); /* false if either is NULL */
bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* Decodes the character at `text`, and returns its length in bytes, or 0 at the NUL or for invalid UTF-8. */
int text_read_utf8(const char *text, uint32_t *code_point);

/* Replaces control characters and invalid UTF-8 with '?'. */
void text_sanitize(char *text);

/* Returns the edit (Levenshtein) distance, ignoring case. Only the first 64 bytes of `b` count. */
int text_distance(const char *a, const char *b);

/* Formats a number of bytes for people, such as "1.5 GiB". Use it as text_size(n).text. */
struct size_text {
    char text[24];
};
struct size_text text_size(double bytes);
