/* A tar archive as a stream. */
#pragma once

#include "base/stream.h"

/* Returns a stream of a tar archive with `count` files at its top level. The names are not copied, and must outlive the
 * stream. The function takes ownership of the streams in `files`, even on failure. If one of them is NULL, it returns
 * NULL and keeps the error that making that stream set. */
struct stream *tar_stream(const char *const *names, struct stream **files, int count, struct error *err);
