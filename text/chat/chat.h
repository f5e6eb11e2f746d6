/* Turns a conversation into a prompt, by a model's own chat template. A chat format never changes once it is loaded, so
 * any number of threads may use it at once. */
#pragma once

#include "text/tokenizer/tokenizer.h"

#include <jansson.h>

/* A model's chat template, and what is known of how the model writes its reasoning and its tool calls. */
struct chat_format;

/* Reads the chat template in a model's folder. Fails with ERROR_NOT_FOUND if there is none, and otherwise names what is
 * wrong or not supported. The tokenizer must outlive the format. `image_token` is the placeholder for an image, or -1
 * if the model takes none. */
struct chat_format *chat_format_load(const char *directory, const struct tokenizer *tokenizer, int32_t image_token,
                                     struct error *err);
void chat_format_destroy(struct chat_format *format);

/* Returns the tokens with which the model ends its turn. They may be missing from its list of end tokens. */
struct token_ids chat_format_end_tokens(const struct chat_format *format);

enum tool_choice { TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED };

enum reasoning_choice {
    REASONING_DEFAULT,    /* as the template has it */
    REASONING_OFF,        /* refused if the model reasons and cannot be told not to */
    REASONING_ON,         /* refused if the model cannot reason */
    REASONING_IF_CAPABLE, /* on, unless the model cannot reason */
};

/* What either chat API asks for. The API's codec has checked its form. */
struct conversation {
    /* At least one object, each with:
     *   role               "system", "developer", "user", "assistant" or "tool"
     *   content            a string, which may be empty, or a list of parts with images: see content.h
     *   name               optional; a tool's message has the name of the function that was called, if that is known
     *   reasoning_content  optional, for the assistant
     *   tool_calls         optional and not empty, for the assistant:
     *                      [{"id", "type": "function", "function": {"name", "arguments": an object}}]
     *   tool_call_id       for a tool */
    json_t *messages;
    json_t *tools; /* NULL, or not empty: [{"type": "function", "function": {"name", "description", "parameters"}}] */
    enum tool_choice tool_choice;
    const char *required_tool; /* with TOOL_CHOICE_REQUIRED, the name of one of the tools, or NULL for any of them */
    enum reasoning_choice reasoning;
    const char *effort;         /* a level of reasoning such as "low", or NULL */
    json_t *template_variables; /* the client's chat_template_kwargs, or NULL */
    bool continues_last;        /* the last message is the assistant's, and the reply goes on from its content */
};

/* The tokens around a reply's reasoning, by which a sampler can end the reasoning at a budget. */
struct reasoning_tokens {
    int32_t opening;          /* -1 if the prompt has already opened the reasoning */
    struct token_ids closing; /* the first ends the reasoning, and the others lead up to the answer; none if this reply
                                 has no reasoning, or its markers are not single tokens */
    bool is_possible;         /* the reply may have reasoning */
};

struct chat_prompt {
    struct buffer tokens; /* int32_t; an image is one token, its placeholder */
    struct buffer images; /* int: for each placeholder in turn, the index of its image */
    struct reasoning_tokens reasoning;
    bool is_too_long;          /* that is why it has failed */
    struct reply_setup *reply; /* for reply_parser_create; it does not refer to the conversation */
};

/* Fills in a zeroed prompt, which the caller frees even after a failure. What the model cannot do is refused with an
 * ERROR_USER that names the setting. The prompt may have more than `max_tokens` tokens, but if its text is too long to
 * have so few, this fails without tokenizing it. */
bool chat_prompt_make(const struct chat_format *format, const struct conversation *conversation, int max_tokens,
                      struct chat_prompt *out, struct error *err);
void chat_prompt_free(struct chat_prompt *prompt);
