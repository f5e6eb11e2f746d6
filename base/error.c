#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

PRINTF_LIKE(2, 0) static void compose(struct error *err, const char *format, va_list arguments, const char *cause)
{
    char text[sizeof err->message];
    vsnprintf(text, sizeof text, format, arguments);
    if (cause)
        text_append(text, sizeof text, ": %s", cause);
    text_sanitize(text);
    text_copy(err->message, sizeof err->message, text);
}

void error_set(struct error *err, enum error_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, NULL);
    va_end(arguments);
    err->kind = kind;
}

void error_set_errno(struct error *err, const char *format, ...)
{
    char space[128];
    const char *cause = strerror_r(errno, space, sizeof space);
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, cause);
    va_end(arguments);
    err->kind = ERROR_SERVER;
}

void error_wrap(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, err->message);
    va_end(arguments);
}
