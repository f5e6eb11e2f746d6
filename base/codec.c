#include "base/codec.h"

#include <string.h>

#define ARRAY_ALIGNMENT 8

struct codec codec_writer(struct buffer *out, struct error *err)
{
    return (struct codec){.bytes = out, .offset = out->size, .err = err};
}

struct codec codec_reader(struct buffer *in, struct arena *arena, struct error *err)
{
    return (struct codec){.bytes = in, .arena = arena, .err = err};
}

bool codec_require(struct codec *codec, bool condition)
{
    if (!condition && !codec->failed) {
        error_set(codec->err, ERROR_SERVER, "malformed record at byte %zu", codec->offset);
        codec->failed = true;
    }
    return !codec->failed;
}

/* When writing, appends `data` and returns it. When reading, skips `size` bytes and returns their address, or NULL on
 * failure. */
static const void *transfer(struct codec *codec, const void *data, size_t size)
{
    if (!codec->arena) {
        codec->failed = codec->failed || !buffer_append(codec->bytes, data, size, codec->err);
        codec->offset = codec->bytes->size;
        return data;
    }
    if (!codec_require(codec, size <= codec->bytes->size - codec->offset))
        return NULL;
    codec->offset += size;
    return codec->bytes->data + codec->offset - size;
}

void codec_bytes(struct codec *codec, void *value, size_t size)
{
    const void *bytes = transfer(codec, value, size);
    if (!codec->arena)
        return;
    if (bytes)
        memcpy(value, bytes, size);
    else
        memset(value, 0, size);
}

void codec_text(struct codec *codec, const char **text)
{
    uint32_t size = !codec->arena && *text ? (uint32_t)strlen(*text) + 1 : 0;
    codec_value(codec, size);
    const char *bytes = size > 0 ? transfer(codec, *text, size) : NULL;
    if (codec->arena)
        *text = bytes && codec_require(codec, bytes[size - 1] == '\0') ? bytes : NULL;
}

const void *codec_items(struct codec *codec, const void *items, size_t count, size_t size)
{
    static const uint8_t zeros[ARRAY_ALIGNMENT];
    uint8_t present = items != NULL;
    codec_value(codec, present);
    if (!present || !codec_require(codec, count <= PTRDIFF_MAX / size))
        return codec->arena ? NULL : items;
    transfer(codec, zeros, ROUND_UP(codec->offset, ARRAY_ALIGNMENT) - codec->offset);
    return transfer(codec, items, count * size);
}

void *codec_alloc(struct codec *codec, void *items, int *count, size_t size)
{
    codec_value(codec, *count);
    if (!codec->arena)
        return items;
    /* Every element takes at least one byte, which bounds the allocation that a corrupt count can cause. */
    bool plausible = codec_require(codec, *count >= 0 && (size_t)*count <= codec->bytes->size - codec->offset);
    items = plausible ? arena_new(codec->arena, (size_t)*count, size, codec->err) : NULL;
    if (!items) {
        codec->failed = true;
        *count = 0;
    }
    return items;
}
