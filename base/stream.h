/* A stream produces its bytes as they are read, but knows their total from the start. An HTTP response can thus state a
 * large download's length without holding the download in memory. */
#pragma once

#include "base/buffer.h"

struct stream {
    size_t size; /* the total number of bytes */

    /* Appends the next bytes to `out`. The caller counts them, and must stop calling once it has `size` bytes. */
    bool (*more)(struct stream *stream, struct buffer *out, struct error *err);
    void (*destroy)(struct stream *stream);
};

/* Frees a stream, which may be NULL. */
void stream_destroy(struct stream *stream);

/* Returns a stream of a copy of `text`, without its NUL. */
struct stream *stream_of_text(const char *text, struct error *err);
