#include "base/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

void log_event(enum log_level level, const char *format, ...)
{
    static const char *const prefixes[] = {[LOG_INFO] = "", [LOG_WARNING] = "warning: ", [LOG_ERROR] = "error: "};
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
    fprintf(stderr, "%s tinkerd: %s%s\n", stamp, prefixes[level], text);
}
