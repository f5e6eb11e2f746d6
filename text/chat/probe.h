/* Finds out what a chat template expects and what it writes, by rendering small conversations with it and looking for
 * their words in the results. */
#pragma once

#include "text/chat/format.h"

/* Fills in the rest of a parsed template, and adds to the format's end tokens. */
bool probe_template(struct chat_format *format, struct chat_template *template, struct error *err);

/* The rest is shared by probe.c, probe_tools.c, probe_reasoning.c and probe_images.c. */

struct probe {
    struct chat_format *format;
    struct chat_template *template;
    struct arena texts;
    struct error refusal; /* why the template last refused a conversation */
    struct error *err;
    bool failed; /* memory ran out, and `err` says so */
};

/* A conversation is written with a letter for each message, or for each part of the assistant's next message:
 *
 *   s S   two system messages      r   reasoning       1 2   two tool calls
 *   u U   two of the user          a A two contents    t T   their results
 *   d     the developer's          .   the end of an assistant's message that another one follows
 *   x     one with an unknown role as long as "tool", and X as long as "developer"
 *
 * The text of the part with the letter L is PROBE_TEXT("L"). */
#define PROBE_TEXT(letter) "Qz" letter "zQ"
#define SECOND_FUNCTION "second_function"

struct probe_options {
    json_t *tools;          /* may be NULL */
    const json_t *settings; /* may be NULL */
    bool is_finished;       /* there is no generation prompt */
    int image_in;           /* 0, or the message whose content begins with an image, counting from 1 */
};

/* Returns the rendered text, which lasts as long as the probe. It is empty if the template refuses the conversation. */
const char *probe_render(struct probe *probe, const char *letters, struct probe_options options);

/* Returns whether the template shows every message and content of the conversation. */
bool probe_shows_all(struct probe *probe, const char *letters);

/* Returns whether the template has its own way to write a role, by comparing with a conversation that has an unknown
 * role in its place. Many templates write any role as it comes. */
bool probe_knows_role(struct probe *probe, const char *letters, const char *unknown_letters);

/* Returns the rest of the text after the first `part`, or an empty string. */
const char *probe_after(const char *text, const char *part);

/* Returns `ok`, and notes a failure that has set probe->err. */
bool probe_check(struct probe *probe, bool ok);

/* Returns how many newlines come right before `end`. */
int probe_newlines_before(const char *text, const char *end);

/* Notes the token that ends the assistant's turn, given the text after the turn. Returns whether it starts with one. */
bool probe_add_end_token(struct probe *probe, const char *text);

void probe_tools(struct probe *probe);
void probe_reasoning(struct probe *probe);
void probe_images(struct probe *probe); /* after probe_tools */
