#include "model/input.h"

#include "base/random.h"
#include "model/vision.h"

#include <limits.h>
#include <sodium.h>
#include <xxhash.h>

int input_images_from(struct input_images images, int position)
{
    int first = 0;
    for (int end = images.count; first < end;) {
        int middle = first + (end - first) / 2;
        if (input_image_end(&images.each[middle]) <= position)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

/* Returns the rotary position of a token of text, given how many of the images come before it. */
static int rotary_position_after(struct input_images images, int count, int position)
{
    if (count == 0)
        return position;
    const struct input_image *last = &images.each[count - 1];
    return last->rotary_position + MAX(last->image.grid.rows, last->image.grid.columns) + position -
           input_image_end(last);
}

void input_rotary_position(struct input_images images, int position, int32_t out[ROPE_AXES])
{
    int index = input_images_from(images, position);
    if (index == images.count || position < images.each[index].position) {
        out[0] = out[1] = out[2] = rotary_position_after(images, index, position);
        return;
    }
    const struct input_image *placed = &images.each[index];
    int token = position - placed->position, columns = placed->image.grid.columns;
    out[0] = placed->rotary_position;
    out[1] = placed->rotary_position + token / columns;
    out[2] = placed->rotary_position + token % columns;
}

static int position_of(struct input_images images, int index)
{
    return index < images.count ? images.each[index].position : INT_MAX;
}

/* Inputs sort as if each position held its token and the digest of the image that starts there, if one does. */
int input_compare(struct model_input a, struct model_input b, int *order)
{
    int same = 0; /* images */
    while (same < a.images.count && position_of(a.images, same) == position_of(b.images, same) &&
           strcmp(a.images.each[same].image.digest, b.images.each[same].image.digest) == 0)
        same++;
    int in_a = position_of(a.images, same), in_b = position_of(b.images, same), common = 0;
    for (int end = MIN(MIN(a.length, b.length), MIN(in_a, in_b)); common < end && a.tokens[common] == b.tokens[common];)
        common++;
    if (order && (common == a.length || common == b.length))
        *order = a.length - b.length;
    else if (order && a.tokens[common] != b.tokens[common])
        *order = a.tokens[common] < b.tokens[common] ? -1 : 1;
    else if (order)
        *order = strcmp(in_a == common ? a.images.each[same].image.digest : "",
                        in_b == common ? b.images.each[same].image.digest : "");
    return common;
}

uint64_t input_images_hash(struct input_images images, int first, int end)
{
    uint64_t hash = 0;
    for (int i = input_images_from(images, first); position_of(images, i) < end; i++)
        if (images.each[i].position >= first)
            hash = XXH3_64bits_withSeed(images.each[i].image.digest, IMAGE_DIGEST_SIZE,
                                        random_at(hash, (uint64_t)(images.each[i].position - first)));
    return hash;
}

static bool check_takes_images(const struct vision_config *vision, struct error *err)
{
    return vision_is_served(vision) ||
           fail(err, ERROR_USER, "this model takes no images%s%s", vision->refusal[0] ? ": " : "", vision->refusal);
}

static bool count_pixels(struct input_reader *reader, struct image_size size, struct error *err)
{
    reader->pixels += (int64_t)size.height * size.width;
    return reader->pixels <= MAX_REQUEST_PIXELS ||
           fail(err, ERROR_USER, "the images of one request may have %lld pixels in all: send fewer in each call",
                (long long)MAX_REQUEST_PIXELS);
}

const struct image *input_read_image(struct input_reader *reader, struct image_file file, struct error *err)
{
    const struct vision_config *vision = &reader->config->vision;
    struct image image = {file};
    struct image_size size;
    if (!check_takes_images(vision, err) || !image_read_size(file, &size, err))
        return NULL;
    uint8_t digest[IMAGE_DIGEST_SIZE / 2];
    crypto_generichash(digest, sizeof digest, file.bytes, file.size, NULL, 0);
    sodium_bin2hex(image.digest, sizeof image.digest, digest, sizeof digest);
    struct image *known = table_get(&reader->images, image.digest);
    if (known)
        return known;
    if (!vision_find_grid(vision, size, &image.grid, err) || !count_pixels(reader, size, err) ||
        !image_check(file, err))
        return NULL;
    known = arena_copy(reader->arena, &image, 1, sizeof image, err);
    return known && table_add(&reader->images, known->digest, known, err) ? known : NULL;
}

bool input_join(const struct input_reader *reader, const struct input_chunk *chunks, size_t count,
                struct model_input *out, struct error *err)
{
    size_t text = 0, in_images = 0, images = 0;
    for (const struct input_chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        text += chunk->image ? 0 : chunk->count;
        in_images += chunk->image ? (size_t)token_grid_count(chunk->image->grid) : 0;
        images += chunk->image != NULL;
    }
    if (images > 0 && text + in_images > (size_t)reader->config->context_length)
        return fail(err, ERROR_USER, "it has %zu tokens, %zu of them in images, more than the context length (%d)",
                    text + in_images, in_images, reader->config->context_length);
    int32_t *tokens = arena_new(reader->arena, text + in_images, sizeof *tokens, err);
    *out = (struct model_input){
        tokens, .images.each = images > 0 ? arena_new(reader->arena, images, sizeof *out->images.each, err) : NULL};
    if (!tokens || (images > 0 && !out->images.each))
        return false;
    for (const struct input_chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        if (chunk->image) {
            int rotary_position = rotary_position_after(out->images, out->images.count, out->length);
            out->images.each[out->images.count++] = (struct input_image){out->length, rotary_position, *chunk->image};
            for (int i = 0; i < token_grid_count(chunk->image->grid); i++)
                tokens[out->length++] = reader->config->vision.image_token;
        } else if (chunk->count > 0) {
            memcpy(tokens + out->length, chunk->tokens, chunk->count * sizeof *tokens);
            out->length += (int)chunk->count;
        }
    }
    return true;
}

void input_reader_free(struct input_reader *reader)
{
    table_free(&reader->images);
}
