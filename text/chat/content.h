/* The content of a message. Without images it is a string, which every template takes. With images it is a list of
 * parts, as the templates of vision models expect:
 *
 *     {"type": "text", "text": a string that is not empty}; no two of these are neighbours
 *     {"type": "image", "image": what errors call it, "index": its number among the conversation's images}
 *
 * An image's file never comes into text/. The template writes a placeholder for it. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

static inline bool content_has_images(const json_t *content)
{
    return json_is_array(content);
}

/* NULL counts as empty. */
static inline bool content_is_empty(const json_t *content)
{
    return !content_has_images(content) && json_string_length(content) == 0;
}

struct content_image {
    const char *name; /* NULL if the part is not an image */
    int index;
};

struct content_image content_image_of(const json_t *part);

/* Returns the first image of a content that has one. */
struct content_image content_first_image(const json_t *content);

/* Puts a content together. A zeroed builder is empty. */
struct content_builder {
    json_t *parts;      /* up to the last image, or NULL before the first */
    struct buffer text; /* what follows those; the caller may append to it */
};

static inline bool content_builder_is_empty(const struct content_builder *builder)
{
    return !builder->parts && builder->text.size == 0;
}

/* Appends a content, after `separator` if neither is empty. */
bool content_builder_add(struct content_builder *builder, const char *separator, const json_t *content,
                         struct error *err);

/* Appends an image, after `separator` unless the builder is empty. */
bool content_builder_add_image(struct content_builder *builder, const char *separator, struct content_image image,
                               struct error *err);

/* Returns a new reference to the content, or NULL if memory runs out, and leaves the builder empty. */
json_t *content_builder_take(struct content_builder *builder);
void content_builder_free(struct content_builder *builder);
