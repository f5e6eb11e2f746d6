/* One line on standard error per event. Any thread may log. */
#pragma once

#include "base/error.h"

enum log_level { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR, LOG_LEVELS };
extern const char *const log_level_names[LOG_LEVELS];

/* Events below it are left out. It is LOG_INFO at first, and may be set only while there is one thread that logs. */
void log_set_level(enum log_level level);

void log_event(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_event(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_event(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_event(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_event(LOG_ERROR, __VA_ARGS__)
