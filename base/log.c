#include "base/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

const char *const log_level_names[] = {"debug", "info", "warning", "error"};
static enum log_level min_level = LOG_INFO;

void log_set_level(enum log_level level)
{
    min_level = level;
}

void log_event(enum log_level level, const char *format, ...)
{
    if (level < min_level)
        return;
    char text[2048], stamp[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_sanitize(text);

    time_t now = time(NULL);
    struct tm local;
    if (!localtime_r(&now, &local) || strftime(stamp, sizeof stamp, "%F %T", &local) == 0)
        stamp[0] = '\0';
    fprintf(stderr, "%s tinkerd: %s: %s\n", stamp, log_level_names[level], text);
}
