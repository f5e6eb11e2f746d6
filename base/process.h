/* Asking another program something. */
#pragma once

#include "base/buffer.h"

/* Runs `argv`, which end with NULL, and appends what it prints to `out`, with a terminator that is not counted. Fails
 * unless it exits with 0 within `seconds`. */
bool process_capture(const char *const *argv, double seconds, struct buffer *out, struct error *err);
