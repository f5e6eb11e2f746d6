/* Serializes structures to bytes and back. A structure has one function that lists its fields, and that function writes
 * or reads depending on the codec that it is given, so the two directions cannot drift apart:
 *
 *     codec_value(codec, datum->length);
 *     codec_array(codec, datum->tokens, datum->length);
 *
 * The first failure sets `failed` and `err`. Later calls then write nothing and read zeros or NULL, so a caller needs
 * to check only once, at the end.
 *
 * Format: values follow each other in little-endian order without padding. An array is one byte that says whether it is
 * present and, if it is, zeros up to a multiple of 8 bytes from the start of the buffer, and then the elements. The
 * caller writes the array's count separately. A text is a 32-bit size that includes the NUL (0 for a NULL pointer), and
 * then the bytes. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

struct codec {
    struct buffer *bytes;
    struct arena *arena; /* NULL when writing */
    size_t offset;
    bool failed;
    struct error *err;
};

/* Returns a codec that appends to `out`. */
struct codec codec_writer(struct buffer *out, struct error *err);

/* Returns a codec that reads `in`. The pointers that it reads point into `in` or `arena`, so both must outlive the
 * decoded structure. */
struct codec codec_reader(struct buffer *in, struct arena *arena, struct error *err);

/* Writes or reads `size` raw bytes, or a string that may be NULL. */
void codec_bytes(struct codec *codec, void *value, size_t size);
void codec_text(struct codec *codec, const char **text);
/* These two implement codec_array and codec_list. */
const void *codec_items(struct codec *codec, const void *items, size_t count, size_t size);
void *codec_alloc(struct codec *codec, void *items, int *count, size_t size);

/* Fails the codec with "malformed record" unless `condition` holds. Returns true if the codec has not failed. */
bool codec_require(struct codec *codec, bool condition);

/* Writes or reads a field that holds no pointers. */
#define codec_value(codec, field) codec_bytes(codec, &(field), sizeof(field))

/* Writes or reads an array whose elements hold no pointers. The array may be NULL. */
#define codec_array(codec, field, count) ((field) = codec_items(codec, field, count, sizeof *(field)))

/* Writes or reads the count of an array of structures, and allocates the array when reading. The caller then writes or
 * reads each structure. */
#define codec_list(codec, field, count) ((field) = codec_alloc(codec, field, &(count), sizeof *(field)))
