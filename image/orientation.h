/* Cameras store pixels as the sensor lay, and note in the file's metadata how to turn them upright. */
#pragma once

#include "image/image.h"

/* What has to be done to the stored pixels, with the numbers of EXIF. */
enum orientation {
    ORIENTATION_UPRIGHT = 1,
    ORIENTATION_FLIP_LEFT_RIGHT,
    ORIENTATION_TURN_HALF,
    ORIENTATION_FLIP_TOP_BOTTOM,
    ORIENTATION_TRANSPOSE,
    ORIENTATION_TURN_RIGHT,
    ORIENTATION_TRANSVERSE,
    ORIENTATION_TURN_LEFT,
};

/* Some bytes of a file, or of something inflated from it. */
struct image_bytes {
    const uint8_t *data;
    size_t size;
};

#define EXIF_PREFIX "Exif\0\0"
#define EXIF_PREFIX_SIZE 6

/* Finds the orientation in EXIF data or, if that has none, in XMP text. Either may be empty or damaged. */
enum orientation orientation_find(struct image_bytes exif, struct image_bytes xmp);

struct image_size orientation_upright_size(enum orientation orientation, struct image_size stored);

/* An image whose pixel (y, x) is at origin + y * row_step + x * column_step. The steps may be negative. */
struct image_view {
    const uint8_t *origin;
    ptrdiff_t row_step, column_step;
    struct image_size size;
};

/* Shows stored pixels upright, without moving them. */
struct image_view orientation_upright_view(enum orientation orientation, const uint8_t *pixels,
                                           struct image_size stored);
