/* The parts of parsing a chat request that the two APIs share. */
#pragma once

#include "api/chat/request.h"

/* Reads the model, `stream`, the sampler's settings, and the stop strings in the field `stop_key`. */
bool parsing_read_common(const json_t *body, const char *stop_key, struct arena *arena, struct chat_request *out,
                         struct error *err);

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
