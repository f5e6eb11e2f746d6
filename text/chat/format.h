/* What is known of a model's chat templates. None of it comes from the model's name: probe.h says how it is found. */
#pragma once

#include "base/memory.h"
#include "text/chat/chat.h"
#include "text/chat/files.h"
#include "text/chat/syntax.h"
#include "text/template/template.h"

/* When a template shows the system message that starts a conversation. */
enum system_support { SYSTEM_NEVER, SYSTEM_IF_USER_IS_LAST, SYSTEM_IF_ANY_USER, SYSTEM_ALWAYS };

enum tools_form {
    TOOLS_AS_TEXT, /* the template ignores them, so tinkerd describes them in the system message */
    TOOLS_WRAPPED, /* {"type": "function", "function": {...}} */
    TOOLS_FLAT,    /* only the inner object */
};

enum calls_form { CALLS_AS_TEXT, CALLS_WITH_OBJECTS, CALLS_WITH_STRINGS };
enum id_form { IDS_ANY, IDS_NINE_CHARACTERS, IDS_WITH_NAMES };

/* How the content of a message with tool calls gets into the prompt. */
enum call_content {
    CALL_CONTENT_SHOWN,
    CALL_CONTENT_AS_REASONING, /* the template shows content or reasoning, and refuses both at once */
    CALL_CONTENT_IN_OWN_TURN,
    CALL_CONTENT_INSERTED, /* before the call, in the rendered text */
};

/* What a template does with an image in a message's content. It shows one by writing the model's image token once. */
enum image_support { IMAGES_LEFT_OUT, IMAGES_REFUSED, IMAGES_REPEATED, IMAGES_SHOWN };

/* What a template expects of a conversation. */
struct template_traits {
    enum system_support system;
    bool shows_later_system, knows_developer, knows_results;
    bool needs_alternation; /* of the user's and the assistant's turns */
    const char *reasoning_key;
    struct {
        enum image_support system, user, assistant, tool;
    } images;

    enum tools_form tools;
    bool needs_whole_tools; /* each with a description and parameters */
    bool tools_need_user;   /* it puts them in the first turn, and takes that for the user's */
    enum calls_form calls;
    enum id_form ids;
    enum call_content call_content;
    bool needs_answer_to_results; /* before the user's next turn */
    bool takes_one_call;          /* in each message */
};

/* A call of EXAMPLE_FUNCTION as the template writes it, and the parts of that text. */
struct call_example {
    const char *whole, *before_name, *after_name;
    const char *after_arguments; /* only if they are JSON */
};

/* The objects here hold the template's variables for each choice. */
struct reasoning_controls {
    bool is_capable;
    bool writes_empty_block; /* in the last turn, if that has no reasoning */
    json_t *on, *off;        /* `off` is NULL if the template has no switch */
    json_t *levels;          /* from the name of each level of effort to its variables; empty if there are no levels */
};

struct chat_template {
    struct template *jinja; /* NULL if the model has no template for this use */
    const char *source;
    const json_t *special_tokens;
    struct template_traits traits;
    struct reply_syntax syntax;
    struct call_example example;
    struct reasoning_controls reasoning;
    struct buffer closing_tokens; /* int32_t: see struct reasoning_tokens */
    int32_t opening_token;        /* or -1 */
};

struct chat_format {
    const struct tokenizer *tokenizer;
    int32_t image_token; /* or -1 */
    struct chat_files files;
    struct chat_template templates[TEMPLATE_USES];
    struct template *to_json;
    struct buffer end_tokens; /* int32_t */
    struct arena arena;
};

/* Renders with the variables that transformers gives. `client` has the messages, and may have tools and others.
 * `settings` has the server's own further variables, and may be NULL. */
bool chat_template_render(const struct chat_template *template, const json_t *client, const json_t *settings,
                          bool adds_generation_prompt, struct marked_text *out, struct error *err);

/* Appends a value as Python's json.dumps writes it, which is how models have seen JSON in their training. */
bool chat_format_append_json(const struct chat_format *format, const json_t *value, struct buffer *out,
                             struct error *err);

/* Appends the tokens of a text from the template or from tinkerd. */
bool chat_format_encode(const struct chat_format *format, const char *text, struct buffer *tokens, struct error *err);

/* Returns `ok`, and sets the error if it is false. It is for jansson's results, which fail only for lack of memory. */
static inline bool chat_check_memory(bool ok, struct error *err)
{
    return ok || fail(err, ERROR_SERVER, "out of memory: cannot prepare a conversation");
}
