/* Errors are values. A function that can fail takes a `struct error *`, normally as its last argument. On failure it
 * fills that in and returns false or NULL. */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

/* These numbers are stored in the journal, so they must not change. */
enum error_kind {
    ERROR_USER = 0,      /* the request, option or file is at fault */
    ERROR_NOT_FOUND = 1, /* the request, option or file names something that does not exist */
    ERROR_SERVER = 2,    /* the machine is at fault */
    ERROR_BUSY = 3,      /* nothing is at fault, and a later retry may succeed */
};

struct error {
    enum error_kind kind;
    char message[1020]; /* always one line of valid UTF-8, whatever the format's arguments held */
};

void error_set(struct error *err, enum error_kind kind, const char *format, ...) PRINTF_LIKE(3, 4);

/* Sets an ERROR_SERVER whose message ends with the text of errno. */
void error_set_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Puts the formatted text and ": " in front of the message, and keeps the kind. */
void error_wrap(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* These call the three functions above and evaluate to false, for use as `return fail(...)`. */
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_errno(...) (error_set_errno(__VA_ARGS__), false)
#define fail_within(...) (error_wrap(__VA_ARGS__), false)
