/* The input is a PNG or JPEG file. Whatever image_check accepts must decode, and it must refuse nothing that does. */
#include "image/image.h"

#include "image/png_chunks.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <zlib.h>

#define MAX_PIXELS (1 << 16) /* larger images only take longer */

/* Without this, nearly every change to a PNG file would end at a checksum. */
static void mend_checksums(uint8_t *bytes, size_t size)
{
    struct image_file file = {IMAGE_PNG, bytes, size};
    for (struct png_chunk chunk = {0}; chunk_next(file, &chunk) == CHUNK_FOUND;) {
        uint32_t checksum = __builtin_bswap32((uint32_t)crc32(0, chunk.type, (uInt)chunk.size + 4));
        memcpy(bytes + chunk.end - sizeof checksum, &checksum, sizeof checksum);
    }
}

static void check_and_decode(struct image_file file)
{
    struct error err = {ERROR_USER};
    struct image_size own;
    if (image_read_size(file, &own, &err) && own.height * own.width <= MAX_PIXELS) {
        /* Zero keeps a side's length. */
        int height = (int)(file.size % 7 * 5), width = (int)(file.size % 11 * 7);
        struct image_size size = {height ? height : own.height, width ? width : own.width};
        uint8_t *pixels = malloc((size_t)size.height * size.width * IMAGE_CHANNELS);
        if (!pixels || image_check(file, &err) != image_decode(file, size, pixels, &err))
            abort();
        free(pixels);
    }
    if (err.kind != ERROR_USER)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t *bytes = malloc(size + !size);
    if (!bytes)
        abort();
    memcpy(bytes, data, size);
    enum image_format format = size > 0 && data[0] == 0xff ? IMAGE_JPEG : IMAGE_PNG;
    if (format == IMAGE_PNG && size % 8 != 0)
        mend_checksums(bytes, size);
    check_and_decode((struct image_file){format, bytes, size});
    free(bytes);
    return 0;
}
