#include "text/chat/adapt.h"

#include "base/text.h"

#include <string.h>

#define PARAGRAPH "\n\n"

bool adapt_has_role(const json_t *message, const char *role)
{
    return text_equal(json_string_value(json_object_get(message, "role")), role);
}

bool adapt_append(struct adapter *adapter, const char *separator, const json_t *content)
{
    return content_builder_add(&adapter->draft, separator, content, adapter->err);
}

bool adapt_separate(struct adapter *adapter, const char *separator)
{
    return content_builder_is_empty(&adapter->draft) ||
           buffer_append(&adapter->draft.text, separator, strlen(separator), adapter->err);
}

bool adapt_set(struct adapter *adapter, json_t *object, const char *key, json_t *value)
{
    return chat_check_memory(json_object_set_new(object, key, value) == 0, adapter->err);
}

bool adapt_push(struct adapter *adapter, json_t *list, json_t *value)
{
    return chat_check_memory(json_array_append_new(list, value) == 0, adapter->err);
}

bool adapt_store(struct adapter *adapter, json_t *object, const char *key)
{
    return adapt_set(adapter, object, key, content_builder_take(&adapter->draft));
}

bool adapt_rebuild(struct adapter *adapter, bool (*pass)(struct adapter *adapter, json_t *out))
{
    json_t *out = json_array();
    bool ok = chat_check_memory(out, adapter->err) && pass(adapter, out);
    json_decref(adapter->messages);
    adapter->messages = out;
    return ok;
}

static bool is_system(const json_t *message)
{
    return adapt_has_role(message, "system") || adapt_has_role(message, "developer");
}

static bool copy_messages(struct adapter *adapter, json_t *out)
{
    const struct template_traits *traits = adapter->traits;
    for (size_t i = 0; i < json_array_size(adapter->messages); i++) {
        json_t *original = json_array_get(adapter->messages, i), *message = json_object();
        if (!adapt_push(adapter, out, message))
            return false;
        const char *key;
        json_t *value;
        json_object_foreach (original, key, value)
            if (!adapt_set(adapter, message, text_equal(key, "reasoning_content") ? traits->reasoning_key : key,
                           json_incref(value)))
                return false;
        bool stays = traits->knows_developer && i == 0;
        if (adapt_has_role(message, "developer") && !stays &&
            !adapt_set(adapter, message, "role", json_string("system")))
            return false;
    }
    return true;
}

/* Joins all system messages into one at the start. */
static bool gather_system(struct adapter *adapter, json_t *out)
{
    json_t *first = NULL;
    for (size_t i = 0; i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i);
        if (!is_system(message) ? !adapt_push(adapter, out, json_incref(message))
                                : !adapt_append(adapter, PARAGRAPH, json_object_get(message, "content")))
            return false;
        if (!first && is_system(message))
            first = message;
    }
    return !first || (adapt_store(adapter, first, "content") &&
                      chat_check_memory(json_array_insert(out, 0, first) == 0, adapter->err));
}

bool adapt_start_with_user(struct adapter *adapter)
{
    size_t first = 0;
    while (is_system(json_array_get(adapter->messages, first)))
        first++;
    return adapt_has_role(json_array_get(adapter->messages, first), "user") ||
           chat_check_memory(json_array_insert_new(adapter->messages, first,
                                                   json_pack("{ss ss}", "role", "user", "content", "")) == 0,
                             adapter->err);
}

/* Moves the system message into a user's message, if the template would not show it. */
static bool place_system(struct adapter *adapter)
{
    json_t *system = json_array_get(adapter->messages, 0), *first_user = NULL, *last_user = NULL, *message = NULL;
    enum system_support support = adapter->traits->system;
    if (!is_system(system) || support == SYSTEM_ALWAYS)
        return true;
    for (size_t i = 1; i < json_array_size(adapter->messages); i++) {
        message = json_array_get(adapter->messages, i);
        if (adapt_has_role(message, "user")) {
            first_user = first_user ? first_user : message;
            last_user = message;
        }
    }
    if (!first_user)
        return adapt_set(adapter, system, "role", json_string("user"));
    if (support == SYSTEM_IF_ANY_USER || (support == SYSTEM_IF_USER_IS_LAST && last_user == message))
        return true;
    json_t *user = support == SYSTEM_NEVER ? first_user : last_user;
    return adapt_append(adapter, "", json_object_get(system, "content")) &&
           adapt_append(adapter, PARAGRAPH, json_object_get(user, "content")) &&
           adapt_store(adapter, user, "content") && json_array_remove(adapter->messages, 0) == 0;
}

static bool can_join(const json_t *message, const json_t *next)
{
    return (adapt_has_role(message, "user") && adapt_has_role(next, "user")) ||
           (adapt_has_role(message, "assistant") && adapt_has_role(next, "assistant") &&
            !json_object_get(message, "tool_calls"));
}

/* Joins each run of messages of the user, or of the assistant, into the last of them. */
static bool alternate(struct adapter *adapter, json_t *out)
{
    for (size_t i = 0; i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i);
        if (!adapt_append(adapter, PARAGRAPH, json_object_get(message, "content")))
            return false;
        if (!can_join(message, json_array_get(adapter->messages, i + 1)) &&
            !(adapt_store(adapter, message, "content") && adapt_push(adapter, out, json_incref(message))))
            return false;
    }
    return true;
}

static bool end_at_last_content(struct adapter *adapter)
{
    json_t *last = json_array_get(adapter->messages, json_array_size(adapter->messages) - 1);
    struct insertion *end = adapt_append(adapter, "", json_object_get(last, "content"))
                                ? insertions_add(adapter->insertions, &adapter->draft.text, adapter->err)
                                : NULL;
    if (end)
        end->ends_prompt = true;
    return end && buffer_append(&adapter->draft.text, " ", 1, adapter->err) && adapt_store(adapter, last, "content");
}

bool adapt_conversation(const struct chat_format *format, const struct chat_template *template,
                        const struct conversation *conversation, json_t *tools, json_t *variables,
                        struct insertions *insertions, struct error *err)
{
    const struct template_traits *traits = &template->traits;
    struct adapter adapter = {format, template, traits, insertions, json_incref(conversation->messages), .err = err};
    bool ok = adapt_rebuild(&adapter, copy_messages) &&
              (traits->shows_later_system || adapt_rebuild(&adapter, gather_system)) &&
              (!tools || !traits->tools_need_user || adapt_start_with_user(&adapter)) &&
              (!traits->needs_alternation || adapt_rebuild(&adapter, alternate)) && adapt_calls_and_results(&adapter) &&
              (!tools || adapt_tools(&adapter, tools, variables)) && place_system(&adapter) &&
              (!traits->needs_alternation || adapt_rebuild(&adapter, alternate)) &&
              (!conversation->continues_last || end_at_last_content(&adapter)) &&
              adapt_set(&adapter, variables, "messages", json_incref(adapter.messages));
    json_decref(adapter.messages);
    content_builder_free(&adapter.draft);
    return ok;
}
