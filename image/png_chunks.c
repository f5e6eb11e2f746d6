#include "image/png_chunks.h"

#include "base/memory.h"

#define ZLIB_CONST
#include <ctype.h>
#include <sodium.h>
#include <string.h>
#include <zlib.h>

#define CHUNK_OVERHEAD 12

/* The rest of a longer text is not read. The ratio keeps the time in proportion to the file's size, since the limits on
 * pixels do not bound it. */
#define MAX_INFLATED_TEXT MIB
#define MAX_TEXT_RATIO 32

enum chunk_status chunk_next(struct image_file file, struct png_chunk *chunk)
{
    size_t start = chunk->end ? chunk->end : PNG_SIGNATURE_SIZE;
    if (file.size < start + CHUNK_OVERHEAD)
        return CHUNK_CUT_SHORT;
    const uint8_t *at = file.bytes + start;
    size_t size = (size_t)at[0] << 24 | (size_t)at[1] << 16 | (size_t)at[2] << 8 | at[3];
    for (int i = 4; i < 8; i++)
        if ((at[i] < 'A' || at[i] > 'Z') && (at[i] < 'a' || at[i] > 'z'))
            return CHUNK_CORRUPT;
    if (size > INT32_MAX)
        return CHUNK_CORRUPT;
    if (size > file.size - start - CHUNK_OVERHEAD)
        return CHUNK_CUT_SHORT;
    *chunk = (struct png_chunk){at + 4, at + 8, size, start, start + CHUNK_OVERHEAD + size};
    return CHUNK_FOUND;
}

bool chunk_is(const struct png_chunk *chunk, const char *type)
{
    return chunk->type && memcmp(chunk->type, type, 4) == 0;
}

static bool is_text(const struct png_chunk *chunk, const char *keyword)
{
    return (chunk_is(chunk, "tEXt") || chunk_is(chunk, "zTXt") || chunk_is(chunk, "iTXt")) &&
           chunk->size > strlen(keyword) && memcmp(chunk->data, keyword, strlen(keyword) + 1) == 0;
}

/* Returns what follows the first `count` separators, which is nothing if there are fewer. */
static struct image_bytes skip_fields(struct image_bytes text, char separator, int count)
{
    for (; count > 0 && text.size > 0; count--) {
        const uint8_t *found = memchr(text.data, separator, text.size);
        size_t skipped = found ? (size_t)(found - text.data) + 1 : text.size;
        text = (struct image_bytes){text.data + skipped, text.size - skipped};
    }
    return text;
}

/* A damaged text becomes empty. */
static bool inflate_text(struct image_bytes *text, struct arena *arena, struct error *err)
{
    size_t capacity = MIN(MAX_TEXT_RATIO * text->size, MAX_INFLATED_TEXT);
    uint8_t *inflated = arena_new(arena, capacity, 1, err);
    if (!inflated)
        return false;
    z_stream stream = {
        .next_in = text->data, .avail_in = (uInt)text->size, .next_out = inflated, .avail_out = (uInt)capacity};
    int status = inflateInit(&stream);
    if (status == Z_OK) {
        status = inflate(&stream, Z_SYNC_FLUSH);
        inflateEnd(&stream);
    }
    *text = (struct image_bytes){inflated, status == Z_OK || status == Z_STREAM_END ? stream.total_out : 0};
    return status != Z_MEM_ERROR || fail(err, ERROR_SERVER, "out of memory: cannot read a PNG file's metadata");
}

/* After its keyword, zTXt has the compression method. iTXt has whether it is compressed, the method, a language and a
 * translated keyword. */
static bool read_text(const struct png_chunk *chunk, struct image_bytes *out, struct arena *arena, struct error *err)
{
    *out = skip_fields((struct image_bytes){chunk->data, chunk->size}, '\0', 1);
    if (chunk_is(chunk, "tEXt") || out->size < 2)
        return true;
    bool compressed = chunk_is(chunk, "zTXt") || out->data[0];
    *out = chunk_is(chunk, "zTXt") ? (struct image_bytes){out->data + 1, out->size - 1}
                                   : skip_fields((struct image_bytes){out->data + 2, out->size - 2}, '\0', 2);
    return !compressed || inflate_text(out, arena, err);
}

/* ImageMagick's text for EXIF data has an empty line, a name and a size, and then lines of hexadecimal digits. */
static bool read_raw_profile(const struct png_chunk *chunk, struct image_bytes *out, struct arena *arena,
                             struct error *err)
{
    struct image_bytes text;
    if (!read_text(chunk, &text, arena, err))
        return false;
    text = skip_fields(text, '\n', 3);
    size_t last_digits = 0;
    while (last_digits < text.size && isxdigit(text.data[text.size - 1 - last_digits]))
        last_digits++;
    text.size -= last_digits % 2; /* a text that was not inflated whole may end within a byte */
    uint8_t *bytes = arena_new(arena, text.size / 2 + 1, 1, err);
    if (!bytes)
        return false;
    size_t size = 0;
    bool valid = text.size > 0 &&
                 sodium_hex2bin(bytes, text.size / 2 + 1, (const char *)text.data, text.size, "\n ", &size, NULL) == 0;
    *out = (struct image_bytes){bytes, valid ? size : 0};
    return true;
}

bool chunks_read_orientation(struct image_file file, enum orientation *out, struct error *err)
{
    /* The last chunk of each kind counts, so at most two are inflated. */
    struct png_chunk chunk = {0}, exif_chunk = {0}, profile_chunk = {0}, xmp_chunk = {0};
    while (chunk_next(file, &chunk) == CHUNK_FOUND && !chunk_is(&chunk, "IEND") && !chunk_is(&chunk, "fdAT")) {
        if (chunk_is(&chunk, "eXIf"))
            exif_chunk = chunk;
        else if (is_text(&chunk, "Raw profile type exif"))
            profile_chunk = chunk;
        else if (is_text(&chunk, "XML:com.adobe.xmp"))
            xmp_chunk = chunk;
    }
    struct arena arena = {0};
    struct image_bytes exif = {exif_chunk.data, exif_chunk.size}, xmp = {0};
    bool ok = (exif_chunk.type || !profile_chunk.type || read_raw_profile(&profile_chunk, &exif, &arena, err)) &&
              (!xmp_chunk.type || read_text(&xmp_chunk, &xmp, &arena, err));
    if (ok)
        *out = orientation_find(exif, xmp);
    arena_free(&arena);
    return ok;
}
