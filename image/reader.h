/* What image.c needs of each format's code. */
#pragma once

#include "image/image.h"
#include "image/orientation.h"

struct image_header {
    struct image_size size; /* as the pixels are stored, which may be sideways */
    enum orientation orientation;
};

/* Each function is given a file that starts with the format's signature. The last two may be called only after
 * read_header has succeeded, with a size within the limits. */
struct image_reader {
    bool (*read_header)(struct image_file file, struct image_header *out, struct error *err);
    bool (*check)(struct image_file file, struct error *err);

    /* `pixels` gets [height][width][IMAGE_CHANNELS] bytes, for the size in the header. */
    bool (*decode)(struct image_file file, uint8_t *pixels, struct error *err);
};

extern const struct image_reader png_reader, jpeg_reader;

/* Multiplies two bytes that stand for fractions from 0 to 1, and rounds to the nearest. */
static inline uint8_t multiply_fractions(unsigned a, unsigned b)
{
    return (uint8_t)((a * b + 127) / 255);
}
