#include "image/image.h"

#include "base/memory.h"
#include "image/reader.h"
#include "image/resize.h"
#include "image/signature.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    const struct image_reader *reader;
} formats[IMAGE_FORMATS] = {
    [IMAGE_PNG] = {"png", &png_reader},
    [IMAGE_JPEG] = {"jpeg", &jpeg_reader},
};

bool image_format_find(const char *name, enum image_format *out, struct error *err)
{
    const char *wanted = strcasecmp(name, "jpg") == 0 ? "jpeg" : name;
    for (int format = 0; format < IMAGE_FORMATS; format++)
        if (strcasecmp(wanted, formats[format].name) == 0) {
            *out = (enum image_format)format;
            return true;
        }
    return fail(err, ERROR_USER, "the image format '%.40s' is not supported: convert the image to png or jpeg", name);
}

bool image_format_detect(struct image_file *file, struct error *err)
{
    return signature_find_format(*file, &file->format, err);
}

static bool check_size(const char *subject, struct image_size size, struct error *err)
{
    if (size.height < 1 || size.width < 1)
        return fail(err, ERROR_USER, "%s has %d x %d pixels, so it is empty", subject, size.width, size.height);
    if ((int64_t)size.height * size.width > IMAGE_MAX_PIXELS)
        return fail(err, ERROR_USER, "%s has %d x %d pixels, more than the limit of %" PRId64 " pixels: scale it down",
                    subject, size.width, size.height, IMAGE_MAX_PIXELS);
    if (MAX(size.height, size.width) > IMAGE_MAX_SIDE)
        return fail(err, ERROR_USER, "%s has %d x %d pixels, more than the limit of %d on a side: scale it down",
                    subject, size.width, size.height, IMAGE_MAX_SIDE);
    return true;
}

static bool read_header(struct image_file file, struct image_header *out, struct error *err)
{
    if ((unsigned)file.format >= IMAGE_FORMATS)
        return fail(err, ERROR_USER, "the image has the unknown format %d", (int)file.format);
    return signature_check(file, err) && formats[file.format].reader->read_header(file, out, err) &&
           check_size("the image", orientation_upright_size(out->orientation, out->size), err);
}

bool image_read_size(struct image_file file, struct image_size *out, struct error *err)
{
    struct image_header header;
    if (!read_header(file, &header, err))
        return false;
    *out = orientation_upright_size(header.orientation, header.size);
    return true;
}

bool image_check(struct image_file file, struct error *err)
{
    struct image_header header;
    return read_header(file, &header, err) && formats[file.format].reader->check(file, err);
}

bool image_decode(struct image_file file, struct image_size size, uint8_t *pixels, struct error *err)
{
    struct image_header header;
    if (!read_header(file, &header, err) || !check_size("the resized image", size, err))
        return false;
    const struct image_reader *reader = formats[file.format].reader;
    if (header.orientation == ORIENTATION_UPRIGHT && size.height == header.size.height &&
        size.width == header.size.width)
        return reader->decode(file, pixels, err);
    uint8_t *stored = memory_new((size_t)header.size.height * header.size.width, IMAGE_CHANNELS, err);
    bool ok = stored && reader->decode(file, stored, err) &&
              resize_bicubic(orientation_upright_view(header.orientation, stored, header.size), size, pixels, err);
    free(stored);
    return ok;
}
