/* Strings in arrays of a fixed size. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* These three always terminate `out`, and return false if the text had to be cut short. */
bool text_copy(char *out, size_t size, const char *text);
bool text_format(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);
bool text_append(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);

bool text_equal(const char *a, const char *b); /* NULL equals nothing */
bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* Reads the character at `text` and returns its length in bytes, or 0 at the end or if it is not valid UTF-8. */
int text_read_utf8(const char *text, uint32_t *code_point);

/* Replaces control characters and invalid UTF-8 with '?'. */
void text_sanitize(char *text);

/* How many letters have to be added, removed or changed to get from one to the other, ignoring case. */
int text_distance(const char *a, const char *b);

/* A size as people write it, such as "1.5 GiB". Use as text_size(n).text. */
struct size_text {
    char text[24];
};
struct size_text text_size(double bytes);
