#include "base/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

PRINTF_LIKE(3, 0) static bool print(char *out, size_t size, const char *format, va_list arguments)
{
    int length = vsnprintf(out, size, format, arguments);
    return length >= 0 && (size_t)length < size;
}

bool text_copy(char *out, size_t size, const char *text)
{
    return text_format(out, size, "%s", text);
}

bool text_format(char *out, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    bool fits = print(out, size, format, arguments);
    va_end(arguments);
    return fits;
}

bool text_append(char *out, size_t size, const char *format, ...)
{
    size_t used = strlen(out);
    va_list arguments;
    va_start(arguments, format);
    bool fits = print(out + used, size - used, format, arguments);
    va_end(arguments);
    return fits;
}

bool text_equal(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

int text_read_utf8(const char *text, uint32_t *code_point)
{
    static const uint32_t smallest[] = {0, 1, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    int length = bytes[0] < 0x80 ? 1 : bytes[0] < 0xc0 ? 0 : bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    if (length == 0 || bytes[0] >= 0xf8)
        return 0;
    uint32_t value = length == 1 ? bytes[0] : bytes[0] & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        value = value << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = value >= 0xd800 && value < 0xe000;
    if (value < smallest[length] || value > 0x10ffff || surrogate)
        return 0;
    *code_point = value;
    return length;
}

void text_sanitize(char *text)
{
    while (*text) {
        uint32_t code_point = 0;
        int length = text_read_utf8(text, &code_point);
        if (length == 0 || code_point < ' ' || (code_point >= 0x7f && code_point < 0xa0))
            *text++ = '?';
        else
            text += length;
    }
}

int text_distance(const char *a, const char *b)
{
    int row[65], length = (int)strnlen(b, 64);
    for (int j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int changed = diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = MIN(changed, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

struct size_text text_size(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < 4; unit++)
        bytes /= 1024;
    struct size_text size;
    text_format(size.text, sizeof size.text, "%.*f %s", unit > 0 && bytes < 100, bytes, units[unit]);
    return size;
}
