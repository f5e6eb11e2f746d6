/* A PNG file is a signature and a list of chunks. A chunk is its data's size, a type of four letters, the data and a
 * checksum. This finds the chunks, and reads the few ancillary ones that matter without relying on their being intact.
 */
#pragma once

#include "image/orientation.h"

#define PNG_SIGNATURE_SIZE 8

struct png_chunk {
    const uint8_t *type, *data;
    size_t size;       /* of the data */
    size_t start, end; /* offsets in the file of the whole chunk */
};

enum chunk_status { CHUNK_FOUND, CHUNK_CUT_SHORT, CHUNK_CORRUPT };

/* Moves on to the next chunk. A zeroed chunk comes before the first. */
enum chunk_status chunk_next(struct image_file file, struct png_chunk *chunk);
bool chunk_is(const struct png_chunk *chunk, const char *type);

/* Reads the orientation from an eXIf chunk, or from the text chunks that have EXIF or XMP data. It fails only for lack
 * of memory. */
bool chunks_read_orientation(struct image_file file, enum orientation *out, struct error *err);
