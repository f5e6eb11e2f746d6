/* The input of a datum or of a prompt is a list of chunks, each of which is some tokens or an image. It is held as one
 * array of tokens, in which the model's image token fills an image's positions, and a list of the images beside it. So
 * two inputs are the same only if both their tokens and their images are. */
#pragma once

#include "base/memory.h"
#include "base/table.h"
#include "model/config.h"

#define IMAGE_DIGEST_SIZE 33 /* 128 bits of BLAKE2b in hex, and a terminator */

/* In all the different images of one request, which bounds the time that decoding them takes. */
#define MAX_REQUEST_PIXELS ((int64_t)1 << 32)

/* An image that has passed its checks. */
struct image {
    struct image_file file;
    struct token_grid grid;
    char digest[IMAGE_DIGEST_SIZE]; /* of the file's bytes */
};

struct input_image {
    int position;        /* of its first token */
    int rotary_position; /* see input_rotary_position */
    struct image image;
};

/* The images of one input, in order. */
struct input_images {
    int count;
    struct input_image *each;
};

struct model_input {
    const int32_t *tokens;
    int length;
    struct input_images images;
};

static inline int input_image_end(const struct input_image *placed)
{
    return placed->position + token_grid_count(placed->image.grid);
}

/* Returns the index of the first image that has the position or comes after it, or else their count. */
int input_images_from(struct input_images images, int position);

/* Gives the coordinates with which RoPE rotates the token at a position: time, row and column.
 *
 * All three are the same for text, and rise by one with each token. An image's tokens all have the time at which it
 * starts, and add their row and their column to that. The text after it goes on from the highest of those. */
void input_rotary_position(struct input_images images, int position, int32_t out[ROPE_AXES]);

/* Returns how many positions two inputs have in common at their start. Unless `order` is NULL, it is set to a number
 * that is negative if `a` sorts before `b`, positive if after it, and 0 if they are the same. */
int input_compare(struct model_input a, struct model_input b, int *order);

/* Returns a hash of the images that start in the positions [first, end), and of how far from `first` they do. It is 0
 * if there are none. */
uint64_t input_images_hash(struct input_images images, int first, int end);

/* Reads the inputs of one request. The caller sets the first two fields, and zeroes the others. */
struct input_reader {
    const struct model_config *config;
    struct arena *arena; /* gets all that is read */
    struct table images; /* those that have passed, by their digests */
    int64_t pixels;
};

/* Checks that the model takes the image, and that all of it can be decoded. The result points at the file's bytes. A
 * file that comes again is not decoded again. Returns NULL on failure. */
const struct image *input_read_image(struct input_reader *reader, struct image_file file, struct error *err);

struct input_chunk {
    const int32_t *tokens;
    size_t count;
    const struct image *image; /* NULL for a chunk of tokens */
};

/* Joins chunks into an input. One with images fails if it is longer than the model's context. */
bool input_join(const struct input_reader *reader, const struct input_chunk *chunks, size_t count,
                struct model_input *out, struct error *err);

/* What has been read stays valid. */
void input_reader_free(struct input_reader *reader);
