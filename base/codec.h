/* Turns structures into bytes and back. One function describes a structure for both directions, so the writer and
 * the reader cannot drift apart. The first failure sticks, and later calls do nothing.
 *
 * Format: values follow each other in little-endian order without padding. An array is a byte that says whether it is
 * present, zeros up to a multiple of 8 bytes from the start, and its items; its count is written by the caller. A text
 * is a 32-bit size that includes the terminator (0 for none), then the bytes. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

struct codec {
    struct buffer *bytes;
    struct arena *arena; /* set only when reading */
    size_t offset;
    bool failed;
    struct error *err;
};

/* Appends to `out`. */
struct codec codec_writer(struct buffer *out, struct error *err);

/* What is read points into `in` or into `arena`: keep both for as long as the structure. */
struct codec codec_reader(struct buffer *in, struct arena *arena, struct error *err);

void codec_bytes(struct codec *codec, void *value, size_t size);
void codec_text(struct codec *codec, const char **text);
const void *codec_items(struct codec *codec, const void *items, size_t count, size_t size);
void *codec_alloc(struct codec *codec, void *items, int *count, size_t size);

/* Marks the bytes as malformed unless `condition` holds. Returns whether all is still well. */
bool codec_require(struct codec *codec, bool condition);

#define codec_value(codec, field) codec_bytes(codec, &(field), sizeof(field))

/* An array of plain values, which may be NULL. */
#define codec_array(codec, field, count) ((field) = codec_items(codec, field, count, sizeof *(field)))

/* The count of an array of structures, and room for them when reading. The caller then describes each one. */
#define codec_list(codec, field, count) ((field) = codec_alloc(codec, field, &(count), sizeof *(field)))
