/* Errors are values: a function that can fail returns false or NULL and fills in its last argument. */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

/* The numbers are stored in the journal. */
enum error_kind {
    ERROR_USER = 0,      /* the request, option or file is at fault */
    ERROR_NOT_FOUND = 1, /* likewise, by naming something that does not exist */
    ERROR_SERVER = 2,    /* the machine is at fault */
    ERROR_BUSY = 3,      /* nobody is: try again later */
};

struct error {
    enum error_kind kind;
    char message[1020]; /* one line of valid UTF-8, whatever went into it */
};

void error_set(struct error *err, enum error_kind kind, const char *format, ...) PRINTF_LIKE(3, 4);

/* A server error that ends with the text of errno. */
void error_set_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Puts "CONTEXT: " in front of the message. */
void error_wrap(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* The same three, for `return fail(...)`. */
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_errno(...) (error_set_errno(__VA_ARGS__), false)
#define fail_within(...) (error_wrap(__VA_ARGS__), false)
