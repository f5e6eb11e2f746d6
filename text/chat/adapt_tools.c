/* Gives a template the tools, the calls and their results in the form that it takes, or else as text. */
#include "base/text.h"
#include "text/chat/adapt.h"
#include "text/chat/typescript.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define SHORT_ID_SIZE 9

static json_t *function_member(const json_t *call, const char *key)
{
    return json_object_get(json_object_get(call, "function"), key);
}

static bool is_short_id(const char *id)
{
    size_t size = 0;
    while (isalnum((unsigned char)id[size]))
        size++;
    return size == SHORT_ID_SIZE && !id[size];
}

static json_t *shorten_id(const char *id)
{
    return is_short_id(id) ? json_string(id) : json_stringn(secret_hash(id, NULL).text, SHORT_ID_SIZE);
}

/* A model that names a function by its id needs every id to have that form, and numbers the calls of a conversation. */
static json_t *id_with_name(const char *id, const char *name, size_t index)
{
    size_t start = strlen(FUNCTION_NAMESPACE), colon = start + strlen(name);
    bool has_form = text_starts_with(id, FUNCTION_NAMESPACE) && text_starts_with(id + start, name) &&
                    id[colon] == ':' && id[colon + 1] && !id[colon + 1 + strspn(id + colon + 1, "0123456789")];
    return has_form ? json_string(id) : json_sprintf(FUNCTION_NAMESPACE "%s:%zu", name, index);
}

static const char *string_or_empty(const json_t *value)
{
    return json_is_string(value) ? json_string_value(value) : "";
}

/* `new_ids` maps each id that has been seen to its replacement, and `index` counts the calls. */
static bool rewrite_call(struct adapter *adapter, json_t *call, json_t *new_ids, size_t index)
{
    const struct template_traits *traits = adapter->traits;
    const char *id = string_or_empty(json_object_get(call, "id"));
    if (!adapt_set(adapter, call, "function", json_copy(json_object_get(call, "function"))))
        return false;
    if (traits->calls == CALLS_WITH_STRINGS &&
        !(chat_format_append_json(adapter->format, function_member(call, "arguments"), &adapter->draft.text,
                                  adapter->err) &&
          adapt_store(adapter, json_object_get(call, "function"), "arguments")))
        return false;
    if (traits->ids == IDS_ANY)
        return true;
    json_t *new_id = traits->ids == IDS_NINE_CHARACTERS
                         ? shorten_id(id)
                         : id_with_name(id, string_or_empty(function_member(call, "name")), index);
    return adapt_set(adapter, new_ids, id, new_id) && adapt_set(adapter, call, "id", json_incref(new_id));
}

static bool rewrite_result(struct adapter *adapter, json_t *message, const json_t *new_ids)
{
    const char *id = string_or_empty(json_object_get(message, "tool_call_id"));
    json_t *new_id = json_object_get(new_ids, id);
    if (!new_id && adapter->traits->ids != IDS_NINE_CHARACTERS)
        return true;
    return adapt_set(adapter, message, "tool_call_id", new_id ? json_incref(new_id) : shorten_id(id));
}

/* Gives each message its own copies of its calls, with the ids and the arguments that the template takes. */
static bool rewrite_calls(struct adapter *adapter)
{
    json_t *new_ids = json_object();
    bool ok = chat_check_memory(new_ids, adapter->err);
    for (size_t i = 0, index = 0; ok && i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i), *calls = json_object_get(message, "tool_calls");
        if (adapt_has_role(message, "tool"))
            ok = rewrite_result(adapter, message, new_ids);
        if (!calls)
            continue;
        json_t *copies = json_array();
        for (size_t j = 0; ok && j < json_array_size(calls); j++)
            ok = adapt_push(adapter, copies, json_copy(json_array_get(calls, j))) &&
                 rewrite_call(adapter, json_array_get(copies, j), new_ids, index++);
        ok = ok && adapt_set(adapter, message, "tool_calls", json_incref(copies));
        json_decref(copies);
    }
    json_decref(new_ids);
    return ok;
}

static bool write_own(struct adapter *adapter, struct marked_text *out, const char *text)
{
    return insertions_write_own(out, text, strlen(text), adapter->err);
}

static bool write_string(struct adapter *adapter, struct marked_text *out, const json_t *string)
{
    return insertions_write_client(out, json_string_value(string), json_string_length(string), adapter->err);
}

static bool write_json(struct adapter *adapter, struct marked_text *out, const json_t *value)
{
    struct buffer json = {0};
    bool ok = chat_format_append_json(adapter->format, value, &json, adapter->err) &&
              insertions_write_client(out, (char *)json.data, json.size, adapter->err);
    buffer_free(&json);
    return ok;
}

static bool insert_content(struct adapter *adapter, json_t *message)
{
    json_t *call = json_array_get(json_object_get(message, "tool_calls"), 0);
    struct insertion *insertion = insertions_add(adapter->insertions, &adapter->draft.text, adapter->err);
    if (insertion)
        insertion->goes_before = adapter->template->example.before_name;
    return insertion && write_string(adapter, &insertion->text, json_object_get(message, "content")) &&
           adapt_append(adapter, "", function_member(call, "name")) &&
           adapt_store(adapter, json_object_get(call, "function"), "name");
}

/* Only text can leave the content of a message. */
static bool check_is_text(struct adapter *adapter, const json_t *content)
{
    return !content_has_images(content) ||
           fail(adapter->err, ERROR_USER, "%s: the model's chat template leaves out an image beside a tool call",
                content_first_image(content).name);
}

/* Finds a place for the content of a message with calls. It may add a message to `out`. */
static bool place_content(struct adapter *adapter, json_t *message, json_t *out)
{
    const char *key = adapter->traits->reasoning_key;
    json_t *content = json_object_get(message, "content"), *reasoning = json_object_get(message, key);
    bool ok = true;
    switch (adapter->traits->call_content) {
    case CALL_CONTENT_SHOWN:
        return true;
    case CALL_CONTENT_AS_REASONING:
        if (json_string_length(reasoning) == 0)
            return true;
        ok = check_is_text(adapter, content) && adapt_append(adapter, "", reasoning) &&
             adapt_append(adapter, "\n\n", content) && adapt_store(adapter, message, key);
        break;
    case CALL_CONTENT_IN_OWN_TURN:
        ok = adapt_push(adapter, out, json_pack("{ss sO}", "role", "assistant", "content", content));
        break;
    case CALL_CONTENT_INSERTED:
        ok = check_is_text(adapter, content) && insert_content(adapter, message);
        break;
    }
    return ok && adapt_set(adapter, message, "content", json_string(""));
}

/* Gives each call of the message at *index a turn of its own, followed by its result. The results are in the order of
 * the calls. Moves *index to the last one that it takes. */
static bool split_calls(struct adapter *adapter, size_t *index, json_t *out)
{
    json_t *message = json_array_get(adapter->messages, *index);
    json_t *calls = json_incref(json_object_get(message, "tool_calls"));
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *next = json_array_get(adapter->messages, *index + 1);
        json_t *turn = i == 0 ? json_incref(message) : json_pack("{ss ss}", "role", "assistant", "content", "");
        ok = adapt_push(adapter, out, turn) && adapt_set(adapter, turn, "tool_calls", json_pack("[O]", call));
        if (ok && adapt_has_role(next, "tool") &&
            json_equal(json_object_get(next, "tool_call_id"), json_object_get(call, "id"))) {
            ok = adapt_push(adapter, out, json_incref(next));
            ++*index;
        }
    }
    json_decref(calls);
    return ok;
}

static bool arrange_calls(struct adapter *adapter, json_t *out)
{
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i);
        size_t count = json_array_size(json_object_get(message, "tool_calls"));
        if (count > 0 && !content_is_empty(json_object_get(message, "content")))
            ok = place_content(adapter, message, out);
        ok = ok && (count > 1 && adapter->traits->takes_one_call ? split_calls(adapter, &i, out)
                                                                 : adapt_push(adapter, out, json_incref(message)));
        const json_t *last = json_array_get(out, json_array_size(out) - 1);
        if (ok && adapter->traits->needs_answer_to_results &&
            (adapt_has_role(last, "tool") || json_object_get(last, "tool_calls")) &&
            adapt_has_role(json_array_get(adapter->messages, i + 1), "user"))
            ok = adapt_push(adapter, out, json_pack("{ss ss}", "role", "assistant", "content", ""));
    }
    return ok;
}

static bool write_calls(struct adapter *adapter, const json_t *calls, struct marked_text *out)
{
    const struct call_example *example = &adapter->template->example;
    const struct call_syntax *syntax = adapter->template->syntax.calls;
    const char *list_close = syntax->list_close ? syntax->list_close : "";
    size_t list_open_size = syntax->list_open ? strlen(syntax->list_open) : 0;
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        ok = write_own(adapter, out, i > 0 ? "\n" : "") &&
             write_own(adapter, out, example->before_name + (i > 0 ? list_open_size : 0)) &&
             write_string(adapter, out, function_member(call, "name")) &&
             write_own(adapter, out, example->after_name) &&
             write_json(adapter, out, function_member(call, "arguments")) &&
             insertions_write_own(out, example->after_arguments, strlen(example->after_arguments) - strlen(list_close),
                                  adapter->err);
    }
    return ok && write_own(adapter, out, list_close);
}

static bool calls_to_text(struct adapter *adapter)
{
    for (size_t i = 0; i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i), *calls = json_object_get(message, "tool_calls");
        if (!calls)
            continue;
        if (!adapt_append(adapter, "", json_object_get(message, "content")) ||
            !adapt_separate(adapter, adapter->template->syntax.newlines.before_call ? "\n" : ""))
            return false;
        struct insertion *insertion = insertions_add(adapter->insertions, &adapter->draft.text, adapter->err);
        if (!insertion || !write_calls(adapter, calls, &insertion->text) || !adapt_store(adapter, message, "content"))
            return false;
        json_object_del(message, "tool_calls");
    }
    return true;
}

/* Makes one turn of the user of each run of results. */
static bool results_to_text(struct adapter *adapter, json_t *out)
{
    static const char open[] = "<tool_response>\n", close[] = "\n</tool_response>";
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(adapter->messages); i++) {
        json_t *message = json_array_get(adapter->messages, i);
        if (!adapt_has_role(message, "tool")) {
            ok = adapt_push(adapter, out, json_incref(message));
            continue;
        }
        ok = adapt_separate(adapter, "\n") && buffer_append(&adapter->draft.text, open, strlen(open), adapter->err) &&
             adapt_append(adapter, "", json_object_get(message, "content")) &&
             buffer_append(&adapter->draft.text, close, strlen(close), adapter->err);
        if (ok && !adapt_has_role(json_array_get(adapter->messages, i + 1), "tool")) {
            json_t *turn = json_pack("{ss}", "role", "user");
            ok = adapt_push(adapter, out, turn) && adapt_store(adapter, turn, "content");
        }
    }
    return ok;
}

bool adapt_calls_and_results(struct adapter *adapter)
{
    const struct template_traits *traits = adapter->traits;
    bool shows_ids = traits->ids != IDS_ANY; /* a template constrains them only because it writes them */
    if (traits->takes_one_call ? !adapt_rebuild(adapter, adapt_gather_results)
                               : !shows_ids && !adapt_rebuild(adapter, adapt_order_results))
        return false;
    if (traits->calls != CALLS_AS_TEXT)
        return rewrite_calls(adapter) && adapt_rebuild(adapter, arrange_calls);
    return calls_to_text(adapter) && (traits->knows_results || adapt_rebuild(adapter, results_to_text));
}

/* A checkpoint that was trained on these words depends on them. */
static bool write_description(struct adapter *adapter, const json_t *tools, struct marked_text *out)
{
    bool ok = write_own(adapter, out, "# Tools\n\nThese functions are at your disposal, one on each line:\n\n");
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = write_json(adapter, out, json_object_get(json_array_get(tools, i), "function")) &&
             write_own(adapter, out, "\n");
    return ok && write_own(adapter, out, "\nTo call one, write its name and its arguments like this:\n\n") &&
           write_own(adapter, out, adapter->template->example.whole) &&
           write_own(adapter, out, "\n\nThe result will come in the next message.");
}

static bool describe_tools(struct adapter *adapter, const json_t *tools)
{
    json_t *system = json_array_get(adapter->messages, 0);
    if (!adapt_has_role(system, "system") && !adapt_has_role(system, "developer")) {
        system = json_pack("{ss}", "role", "system");
        if (!chat_check_memory(json_array_insert_new(adapter->messages, 0, system) == 0, adapter->err))
            return false;
    }
    if (!adapt_append(adapter, "", json_object_get(system, "content")) || !adapt_separate(adapter, "\n\n"))
        return false;
    struct insertion *insertion = insertions_add(adapter->insertions, &adapter->draft.text, adapter->err);
    return insertion && write_description(adapter, tools, &insertion->text) && adapt_store(adapter, system, "content");
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Returns a copy in which every object's keys are sorted, or NULL if memory ran out. */
static json_t *sort_keys(json_t *value) // NOLINT(misc-no-recursion): the depth of a request's JSON is limited
{
    if (!json_is_object(value) && !json_is_array(value))
        return json_incref(value);
    json_t *copy = json_is_array(value) ? json_array() : json_object(), *member;
    const char **keys = malloc((json_object_size(value) + 1) * sizeof *keys), *key;
    bool ok = copy && keys;
    size_t count = 0;
    json_object_foreach (ok ? value : NULL, key, member)
        keys[count++] = key;
    if (count > 0)
        qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; ok && i < count; i++)
        ok = json_object_set_new(copy, keys[i], sort_keys(json_object_get(value, keys[i]))) == 0;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = json_array_append_new(copy, sort_keys(json_array_get(value, i))) == 0;
    free(keys);
    if (!ok)
        json_decref(copy);
    return ok ? copy : NULL;
}

static json_t *reshape_tool(const struct template_traits *traits, json_t *tool)
{
    json_t *function = json_copy(json_object_get(tool, "function"));
    if (traits->needs_whole_tools) {
        json_t *defaults = json_pack("{ss s{ss s{}}}", "description", "", "parameters", "type", "object", "properties");
        bool ok = json_object_update_missing(function, defaults) == 0;
        json_decref(defaults);
        if (!ok) {
            json_decref(function);
            return NULL;
        }
    }
    if (traits->tools == TOOLS_FLAT)
        return function;
    json_t *copy = json_copy(tool);
    if (json_object_set_new(copy, "function", function) == 0)
        return copy;
    json_decref(copy);
    return NULL;
}

bool adapt_tools(struct adapter *adapter, json_t *tools, json_t *variables)
{
    if (adapter->traits->tools == TOOLS_AS_TEXT)
        return describe_tools(adapter, tools);
    json_t *list = json_array();
    bool ok = adapt_set(adapter, variables, "tools", list);
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = adapt_push(adapter, list, reshape_tool(adapter->traits, json_array_get(tools, i)));

    /* Kimi's tokenizer has code that does these two things before it renders the template. */
    if (ok && adapter->template->syntax.calls->names_by_id)
        ok = adapt_set(adapter, variables, "tools", sort_keys(list));
    if (!ok || !template_reads_variable(adapter->template->jinja, TYPESCRIPT_VARIABLE))
        return ok;
    return typescript_declare(adapter->format, json_object_get(variables, "tools"), &adapter->draft.text,
                              adapter->err) &&
           (adapter->draft.text.size == 0 || adapt_store(adapter, variables, TYPESCRIPT_VARIABLE));
}
