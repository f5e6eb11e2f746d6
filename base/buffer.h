/* A growable array of bytes. A zeroed buffer is empty. Growing may move `data`, and fails only for lack of memory. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct buffer {
    uint8_t *data;
    size_t size, capacity;
};

/* Appends `size` uninitialized bytes, and returns their address or NULL. */
void *buffer_extend(struct buffer *buffer, size_t size, struct error *err);
bool buffer_append(struct buffer *buffer, const void *data, size_t size, struct error *err);
/* Writes a NUL after the bytes, without counting it in `size`, so that `data` can be used as a string. */
bool buffer_terminate(struct buffer *buffer, struct error *err);
void buffer_free(struct buffer *buffer);
