/* Bytes that are made as they are read, and whose number is known from the start. */
#pragma once

#include "base/buffer.h"

struct source {
    size_t size;
    bool (*more)(struct source *source, struct buffer *out, struct error *err); /* appends some, while any are left */
    void (*destroy)(struct source *source);
};

void source_destroy(struct source *source);

/* Copies the text. */
struct source *source_of_text(const char *text, struct error *err);
