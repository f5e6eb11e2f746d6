/* The parts of parsing a chat request that the two APIs share. */
#pragma once

#include "api/chat/image_parts.h"
#include "api/chat/request.h"
#include "text/chat/content.h"

#define PART_NAME_SIZE 128 /* of a name such as "messages[2]: content[0]: content[1]" */

/* Reads the model, `stream`, the sampler's settings, and the stop strings in the field `stop_key`. */
bool parsing_read_common(const json_t *body, const char *stop_key, struct arena *arena, struct chat_request *out,
                         struct error *err);

/* Appends a string to `text`, after a line break if both have something. `key` names the value if it is no string. */
bool parsing_add_text(struct content_builder *text, const json_t *value, const char *key, struct error *err);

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
bool parsing_refuse_image_list(const json_t *message, struct error *err);

/* Reads a field that must be there and be a name or an id: not empty, and not very long. */
bool parsing_read_name(const json_t *object, const char *key, const char **out, struct error *err);

/* Builds the messages of a struct conversation. A zeroed list is empty. */
struct message_list {
    json_t *messages;
    json_t *tool_calls; /* those of the next message so far */
    json_t *tool_names; /* for the id of each call, the name of its function */
};

/* Adds a call to the next message, which is the assistant's. It takes ownership of `arguments`. */
bool message_list_add_call(struct message_list *list, const char *id, const char *name, json_t *arguments,
                           struct error *err);

/* Adds a message, with the calls so far, and takes ownership of it. NULL stands for a lack of memory. A tool's message
 * gets the name of the function that it answers. */
bool message_list_add(struct message_list *list, json_t *message, struct error *err);

/* Moves the messages into the conversation, and frees the rest. Returns `ok`, or fails if there are no messages. */
bool message_list_finish(struct message_list *list, bool ok, struct conversation *out, struct error *err);

/* Adds a tool to the conversation. It takes ownership of `function`, which is {"name", "description", "parameters"} or
 * NULL for a lack of memory. */
bool parsing_add_tool(json_t *function, struct conversation *out, struct error *err);

/* Checks that the tools allow the conversation's tool_choice. */
bool parsing_check_tool_choice(const struct conversation *conversation, struct error *err);
