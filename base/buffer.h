/* Bytes that grow at the end. A zeroed buffer is empty. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct buffer {
    uint8_t *data;
    size_t size, capacity;
};

/* Adds `size` bytes of unspecified content and returns where they start. */
void *buffer_extend(struct buffer *buffer, size_t size, struct error *err);
bool buffer_append(struct buffer *buffer, const void *data, size_t size, struct error *err);
/* Puts a terminator after the bytes, which is not counted in the size. */
bool buffer_terminate(struct buffer *buffer, struct error *err);
void buffer_free(struct buffer *buffer);
