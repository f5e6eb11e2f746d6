/* Logging. Each event is one line on standard error. Any thread may log. */
#pragma once

#include "base/error.h"

enum log_level { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR, LOG_LEVELS };
extern const char *const log_level_names[LOG_LEVELS];

/* Sets the lowest level that is printed, which starts as LOG_INFO. No other thread may be logging at the time. */
void log_set_level(enum log_level level);

void log_event(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_event(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_event(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_event(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_event(LOG_ERROR, __VA_ARGS__)
