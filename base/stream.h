/* A stream produces its bytes as they are read, so that an HTTP response need not hold them all in memory. */
#pragma once

#include "base/buffer.h"

#define STREAM_SIZE_UNKNOWN SIZE_MAX

struct stream {
    size_t size; /* the total number of bytes, or STREAM_SIZE_UNKNOWN */

    /* Appends the next bytes to `out`. The caller counts them, and must stop calling once it has `size` bytes. */
    bool (*more)(struct stream *stream, struct buffer *out, struct error *err);
    void (*destroy)(struct stream *stream);

    bool ended; /* a stream of unknown size sets this when it has given its last bytes */
};

/* Frees a stream, which may be NULL. */
void stream_destroy(struct stream *stream);

/* Returns a stream of a copy of `text`, without its NUL. */
struct stream *stream_of_text(const char *text, struct error *err);
