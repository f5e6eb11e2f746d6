/* Reads the content of a message in either API: a string, or a list of texts and images. */
#pragma once

#include "api/chat/image_parts.h"
#include "api/chat/request.h"
#include "text/chat/content.h"

#define PART_NAME_SIZE 128 /* of a name such as "messages[2]: content[0]: content[1]" */

/* Appends a string to `text`, after a line break if both have something. `key` names the value if it is no string. */
bool content_reader_add_text(struct content_builder *text, const json_t *value, const char *key, struct error *err);

/* Puts the contents of a conversation's messages together, one after the other. */
struct content_reader {
    const struct image_part_form *image_form; /* NULL if only text is allowed */
    struct arena *arena;                      /* gets the images' files */
    struct buffer *images;                    /* see struct chat_request */
    struct content_builder content;
};

/* A list of parts that is being read. */
struct part_list {
    const json_t *parts;
    const char *owner;     /* what errors call the object whose content it is */
    const char *separator; /* goes between two of its parts */
};

/* The texts of a list without images are joined by line breaks. In one with images nothing comes between the parts,
 * because transformers gives those to the template as they are. */
struct part_list content_reader_open_list(const struct content_reader *reader, const json_t *parts, const char *owner);

/* Appends a part of the list, which must be a text or an image. */
bool content_reader_add_part(struct content_reader *reader, const struct part_list *list, size_t index,
                             struct error *err);

/* Appends the object's field, which is absent, a string, or a list of parts. `name` is what errors call the object. */
bool content_reader_add(struct content_reader *reader, const json_t *object, const char *name, const char *key,
                        struct error *err);

/* Fails if the message has images beside its content, as in Ollama's API. They would otherwise be left aside with its
 * other unknown fields. */
bool content_reader_refuse_image_list(const json_t *message, struct error *err);
