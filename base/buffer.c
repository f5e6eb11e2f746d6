#include "base/buffer.h"

#include "base/memory.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

void *buffer_extend(struct buffer *buffer, size_t size, struct error *err)
{
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        size_t capacity = MAX(buffer->size + size, buffer->capacity + buffer->capacity / 2 + 64);
        uint8_t *data = size < PTRDIFF_MAX - buffer->size ? realloc(buffer->data, capacity) : NULL;
        if (!data) {
            error_set(err, ERROR_SERVER, "out of memory: cannot grow a buffer by %s", text_size((double)size).text);
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

bool buffer_append(struct buffer *buffer, const void *data, size_t size, struct error *err)
{
    void *added = buffer_extend(buffer, size, err);
    if (added && size > 0)
        memcpy(added, data, size);
    return added != NULL;
}

bool buffer_terminate(struct buffer *buffer, struct error *err)
{
    bool ok = buffer_append(buffer, "", 1, err);
    buffer->size -= ok;
    return ok;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}
