#include "image/signature.h"

#include "base/memory.h"

#include <string.h>

struct signature {
    const char *name;
    size_t offset;
    const char *bytes;
    size_t size;
    const char *advice;
};

#define AT(offset, literal) offset, literal, sizeof(literal) - 1
#define CONVERT "convert it to PNG or JPEG"
#define DECODE "decode it, and send the bytes of the file"

/* The formats that we read come first, at their own numbers. */
static const struct signature signatures[] = {
    [IMAGE_PNG] = {"a PNG file", AT(0, "\x89PNG\r\n\x1a\n"), "give its format as png"},
    [IMAGE_JPEG] = {"a JPEG file", AT(0, "\xff\xd8\xff"), "give its format as jpeg"},
    {"a GIF file", AT(0, "GIF8"), CONVERT},
    {"a WebP file", AT(8, "WEBP"), CONVERT},
    {"an AVIF file", AT(4, "ftypavi"), CONVERT},
    {"a HEIC file", AT(4, "ftyphe"), CONVERT},
    {"a HEIC or AVIF file", AT(4, "ftypmif1"), CONVERT},
    {"a HEIC or AVIF file", AT(4, "ftypmsf1"), CONVERT},
    {"a BMP file", AT(0, "BM"), CONVERT},
    {"a TIFF file", AT(0, "II*\0"), CONVERT},
    {"a TIFF file", AT(0, "MM\0*"), CONVERT},
    {"a JPEG 2000 file", AT(4, "jP  \r\n"), CONVERT},
    {"a JPEG 2000 file", AT(0, "\xff\x4f\xff\x51"), CONVERT},
    {"a JPEG XL file", AT(4, "JXL \r\n"), CONVERT},
    {"a JPEG XL file", AT(0, "\xff\x0a"), CONVERT},
    {"a PDF file", AT(0, "%PDF-"), CONVERT},
    {"a data URL", AT(0, "data:"), DECODE},
    {"base64 text", AT(0, "iVBORw0KGg"), DECODE},
    {"base64 text", AT(0, "/9j/"), DECODE},
    {"a URL", AT(0, "http://"), "download it, and send the bytes of the file"},
    {"a URL", AT(0, "https://"), "download it, and send the bytes of the file"},
    {"a PNG file that was altered as text", AT(0, "\x89PNG"), "read and copy the file in binary mode"},
};

/* These are text, so their marks may come after a declaration or a comment. */
#define MARKUP_WINDOW 1024
static const struct signature markups[] = {
    {"an HTML page", AT(0, "<html"), "check the download that it came from"},
    {"an SVG file", AT(0, "<svg"), CONVERT},
};

static const struct signature *identify(struct image_file file)
{
    for (const struct signature *known = signatures; known < signatures + COUNT_OF(signatures); known++)
        if (file.size >= known->offset + known->size &&
            memcmp(file.bytes + known->offset, known->bytes, known->size) == 0)
            return known;
    for (const struct signature *known = markups; known < markups + COUNT_OF(markups); known++)
        if (memmem(file.bytes, MIN(file.size, MARKUP_WINDOW), known->bytes, known->size))
            return known;
    return NULL;
}

/* A file that ends within the signature counts too. */
static bool starts_as(struct image_file file, enum image_format format)
{
    return file.size > 0 && memcmp(file.bytes, signatures[format].bytes, MIN(file.size, signatures[format].size)) == 0;
}

static bool fail_is_not(struct image_file file, const char *expected, struct error *err)
{
    if (file.size == 0)
        return fail(err, ERROR_USER, "the image is empty: it has no bytes");
    const struct signature *found = identify(file);
    if (found)
        return fail(err, ERROR_USER, "the image is not %s but %s: %s", expected, found->name, found->advice);
    return fail(err, ERROR_USER, "the image is not %s, and its format is unknown: send the bytes of a PNG or JPEG file",
                expected);
}

bool signature_check(struct image_file file, struct error *err)
{
    const struct signature *expected = &signatures[file.format];
    if (!starts_as(file, file.format))
        return fail_is_not(file, expected->name, err);
    return file.size > expected->size || signature_fail_cut_short(file, err);
}

bool signature_find_format(struct image_file file, enum image_format *out, struct error *err)
{
    for (int format = 0; format < IMAGE_FORMATS; format++)
        if (starts_as(file, (enum image_format)format)) {
            *out = (enum image_format)format;
            return true;
        }
    return fail_is_not(file, "a PNG or JPEG file", err);
}

bool signature_fail_cut_short(struct image_file file, struct error *err)
{
    return fail(err, ERROR_USER, "the image is %s that is cut short after %zu bytes", signatures[file.format].name,
                file.size);
}
