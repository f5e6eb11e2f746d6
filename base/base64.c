#include "base/base64.h"

#include <sodium.h>
#include <string.h>

#define SPACES " \t\r\n"

bool base64_decode(const char *text, size_t size, struct arena *arena, const uint8_t **bytes, size_t *count,
                   struct error *err)
{
    while (size > 0 && text[size - 1] && strchr("=" SPACES, text[size - 1]))
        size--;
    int variant = memchr(text, '-', size) || memchr(text, '_', size) ? sodium_base64_VARIANT_URLSAFE_NO_PADDING
                                                                     : sodium_base64_VARIANT_ORIGINAL_NO_PADDING;
    size_t capacity = size / 4 * 3 + 2;
    uint8_t *decoded = arena_new(arena, capacity, 1, err);
    *bytes = decoded;
    return decoded && (sodium_base642bin(decoded, capacity, text, size, SPACES, count, NULL, variant) == 0 ||
                       fail(err, ERROR_USER, "it is not valid base64, or is cut short"));
}
