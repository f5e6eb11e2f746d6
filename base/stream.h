/* Bytes that are made as they are read, and whose number is known from the start. */
#pragma once

#include "base/buffer.h"

struct stream {
    size_t size;
    bool (*more)(struct stream *stream, struct buffer *out, struct error *err); /* appends some, while any are left */
    void (*destroy)(struct stream *stream);
};

void stream_destroy(struct stream *stream);

/* Copies the text. */
struct stream *stream_of_text(const char *text, struct error *err);
