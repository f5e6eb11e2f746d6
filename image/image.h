/* Turns PNG and JPEG files into pixels of a given size, with the bytes that transformers' image processors give.
 *
 * Every image becomes 8-bit RGB, upright as its EXIF orientation says, and with any transparency laid over white. The
 * files come from clients, so each fault in one is an ERROR_USER that names its cause. Any thread may call these
 * functions. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

#define IMAGE_MAX_PIXELS ((int64_t)1 << 26) /* before and after resizing; a photo of 64 megapixels has fewer */
#define IMAGE_MAX_SIDE (1 << 20)
#define IMAGE_CHANNELS 3

/* These numbers are stored in the journal. */
enum image_format { IMAGE_PNG = 0, IMAGE_JPEG = 1, IMAGE_FORMATS };

/* A file in memory, and the format that its sender says it has. */
struct image_file {
    enum image_format format;
    const uint8_t *bytes;
    size_t size;
};

struct image_size {
    int height, width;
};

/* Finds the format with a name such as "png" or "jpeg". */
bool image_format_find(const char *name, enum image_format *out, struct error *err);

/* Sets the file's format from its first bytes. If it has neither format, the error says what it is instead. */
bool image_format_detect(struct image_file *file, struct error *err);

/* Reads the size of the upright image without decoding any pixel. Fails if the file has another format than it should,
 * or exceeds IMAGE_MAX_PIXELS or IMAGE_MAX_SIDE. */
bool image_read_size(struct image_file file, struct image_size *out, struct error *err);

/* Reads the whole file, with as little time and memory as it can. If this succeeds, image_decode can fail only for lack
 * of memory. */
bool image_check(struct image_file file, struct error *err);

/* Decodes the image and resizes it, as torchvision's bicubic resize with antialiasing does for bytes. `pixels` gets
 * [size.height][size.width][IMAGE_CHANNELS] bytes. */
bool image_decode(struct image_file file, struct image_size size, uint8_t *pixels, struct error *err);
