/* One line on standard error per event. Any thread may log. */
#pragma once

#include "base/error.h"

enum log_level { LOG_INFO, LOG_WARNING, LOG_ERROR };

void log_event(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_info(...) log_event(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_event(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_event(LOG_ERROR, __VA_ARGS__)
