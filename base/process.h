/* Runs another program and captures its output. */
#pragma once

#include "base/buffer.h"

/* Runs the NULL-terminated `argv`, searching PATH, and appends its standard output and standard error to `out`,
 * followed by a NUL that is not counted in the size. Fails unless the program exits with status 0. If its output has
 * not ended within `seconds`, it is killed along with its process group. */
bool process_capture(const char *const *argv, double seconds, struct buffer *out, struct error *err);
