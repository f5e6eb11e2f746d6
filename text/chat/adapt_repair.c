/* Repairs a conversation that a template has refused. Each repair is for something that the chat APIs allow and clients
 * send, but that some published template raises an error for. */
#include "text/chat/adapt.h"
#include "text/chat/cursor.h"

#include <string.h>

static bool is_empty_answer(const json_t *message)
{
    return adapt_has_role(message, "assistant") && content_is_empty(json_object_get(message, "content")) &&
           json_string_length(json_object_get(message, "reasoning_content")) == 0 &&
           !json_object_get(message, "tool_calls");
}

/* A reply whose reasoning was not separated comes back with harmony's markers in its content. */
static bool separate_channels(struct adapter *adapter, json_t *message)
{
    const struct reasoning_syntax *markers = adapter->template->syntax.reasoning;
    const json_t *content = json_object_get(message, "content");
    struct cursor cursor = {json_string_value(content), json_string_length(content)};
    if (content_has_images(content) || json_object_get(message, "reasoning_content") ||
        !cursor_take(&cursor, markers->open))
        return true;
    size_t start = cursor.at;
    if (!cursor_find(&cursor, &markers->close, 1))
        cursor.at = cursor.size;
    json_t *reasoning = json_stringn_nocheck(cursor.text + start, cursor.at - start);
    (void)cursor_take_if(&cursor, markers->close);
    if (!cursor_take_if(&cursor, HARMONY_TO_ANSWER))
        (void)cursor_take_if(&cursor, HARMONY_TO_PREAMBLE);
    return adapt_set(adapter, message, "reasoning_content", reasoning) &&
           adapt_set(adapter, message, "content",
                     json_stringn_nocheck(cursor.text + cursor.at, cursor.size - cursor.at));
}

/* The last message stays as it is, because the reply may continue it. */
static bool repair_answers(struct adapter *adapter, json_t *out)
{
    bool ok = true, has_channels = reply_syntax_has_channels(&adapter->template->syntax);
    for (size_t i = 0, count = json_array_size(adapter->messages); ok && i < count; i++) {
        json_t *message = json_array_get(adapter->messages, i);
        if (i + 1 == count || !adapt_has_role(message, "assistant")) {
            ok = adapt_push(adapter, out, json_incref(message));
        } else if (!is_empty_answer(message)) {
            message = json_copy(message);
            ok = adapt_push(adapter, out, message) && (!has_channels || separate_channels(adapter, message));
        }
    }
    return ok;
}

/* gpt-oss's template takes the default of a parameter with a list of choices for a string. */
static bool repair_defaults(struct adapter *adapter, json_t *tools)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *parameters = json_object_get(json_object_get(json_array_get(tools, i), "function"), "parameters");
        const char *key;
        json_t *schema;
        json_object_foreach (json_object_get(parameters, "properties"), key, schema) {
            const json_t *value = json_object_get(schema, "default");
            bool has_choices = json_object_get(schema, "enum") || json_object_get(schema, "oneOf");
            if (has_choices && value && !json_is_string(value) &&
                !(chat_format_append_json(adapter->format, value, &adapter->draft.text, adapter->err) &&
                  adapt_store(adapter, schema, "default")))
                return false;
        }
    }
    return true;
}

bool adapt_repair(const struct chat_format *format, const struct chat_template *template, json_t **messages,
                  json_t **tools, struct error *err)
{
    struct adapter adapter = {format, template, &template->traits, .messages = *messages, .err = err};
    bool ok = adapt_rebuild(&adapter, repair_answers) && adapt_rebuild(&adapter, adapt_gather_results) &&
              adapt_start_with_user(&adapter);
    *messages = adapter.messages;
    if (ok && *tools && reply_syntax_has_channels(&template->syntax)) {
        json_t *copy = json_deep_copy(*tools);
        json_decref(*tools);
        *tools = copy;
        ok = chat_check_memory(copy, err) && repair_defaults(&adapter, copy);
    }
    content_builder_free(&adapter.draft);
    return ok;
}
