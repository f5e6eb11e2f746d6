/* Reshapes a conversation for a template, by the template's traits. What the template would ignore or refuse goes into
 * the text of the messages. A conversation that the template can take as it is stays as it is. */
#pragma once

#include "text/chat/content.h"
#include "text/chat/format.h"
#include "text/chat/insertions.h"

/* Sets `messages`, `tools` and whatever else derives from them in the object `variables`. `tools` may be NULL. The
 * caller applies the insertions to the rendered text. */
bool adapt_conversation(const struct chat_format *format, const struct chat_template *template,
                        const struct conversation *conversation, json_t *tools, json_t *variables,
                        struct insertions *insertions, struct error *err);

/* For a conversation that the template has refused: replaces the caller's references to the messages and the tools with
 * references to repaired ones, which may be equal to them. *tools may be NULL. */
bool adapt_repair(const struct chat_format *format, const struct chat_template *template, json_t **messages,
                  json_t **tools, struct error *err);

/* The rest is shared by the files adapt*.c. */

struct adapter {
    const struct chat_format *format;
    const struct chat_template *template;
    const struct template_traits *traits;
    struct insertions *insertions;
    json_t *messages;             /* copies, whose members may be replaced but not changed */
    struct content_builder draft; /* a content or another string that is being put together */
    struct error *err;
};

bool adapt_has_role(const json_t *message, const char *role);

/* Appends a content or another string to the draft, after `separator` if neither is empty. */
bool adapt_append(struct adapter *adapter, const char *separator, const json_t *content);

/* Appends `separator` to the draft, unless that is empty. */
bool adapt_separate(struct adapter *adapter, const char *separator);

/* Makes the draft a member of the object, and empties it. */
bool adapt_store(struct adapter *adapter, json_t *object, const char *key);

/* These two take ownership of the value, which is NULL if memory ran out. */
bool adapt_set(struct adapter *adapter, json_t *object, const char *key, json_t *value);
bool adapt_push(struct adapter *adapter, json_t *list, json_t *value);

/* Replaces the messages with the list that `pass` makes of them. */
bool adapt_rebuild(struct adapter *adapter, bool (*pass)(struct adapter *adapter, json_t *out));

/* These two passes sort results by their calls. The second also moves a result past other messages, up to its call. */
bool adapt_order_results(struct adapter *adapter, json_t *out);
bool adapt_gather_results(struct adapter *adapter, json_t *out);

/* Adds an empty message of the user's after the first system messages, unless the user speaks there. */
bool adapt_start_with_user(struct adapter *adapter);

bool adapt_calls_and_results(struct adapter *adapter);
bool adapt_tools(struct adapter *adapter, json_t *tools, json_t *variables);
