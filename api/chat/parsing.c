#include "api/chat/parsing.h"

#include "api/codec/fields.h"
#include "api/codec/sampling.h"
#include "base/json.h"
#include "base/text.h"

#include <float.h>
#include <string.h>

#define MAX_NAME_SIZE 512
#define MAX_TOOLS 4096 /* a tool can be a few bytes in a body, and takes about 4 KiB to render */

static bool fail_out_of_memory(struct error *err)
{
    return fail(err, ERROR_SERVER, "out of memory: cannot read the request");
}

static bool read_stop_strings(const json_t *stop, struct arena *arena, struct sampling_params *out, struct error *err)
{
    size_t count = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    if (count > SAMPLING_MAX_STOPS)
        return fail(err, ERROR_USER, "it may have %d strings at most", SAMPLING_MAX_STOPS);
    out->stop_strings = arena_new(arena, count, sizeof *out->stop_strings, err);
    for (size_t i = 0; out->stop_strings && i < count; i++) {
        const json_t *item = json_is_array(stop) ? json_array_get(stop, i) : stop;
        if (!json_is_string(item) || strlen(json_string_value(item)) != json_string_length(item))
            return fail(err, ERROR_USER, "it must be a string or a list of strings, without the character U+0000");
        out->stop_strings[out->stop_string_count++] = json_string_value(item);
    }
    return out->stop_strings != NULL;
}

bool parsing_read_common(const json_t *body, const char *stop_key, struct arena *arena, struct chat_request *out,
                         struct error *err)
{
    struct sampling_params *sampling = &out->sampling;
    *sampling = (struct sampling_params){
        .completion_count = 1, .max_tokens = SAMPLING_TO_CONTEXT_END, .stops_at_end_token = true};
    out->has_seed = json_member(body, "seed");
    out->reply.separates_reasoning = true;
    if (!field_require(body, "model", err) ||
        !field_name(body, "model", MODEL_NAME_SIZE + CHECKPOINT_PATH_SIZE, &out->model, err) ||
        !field_bool(body, "stream", &out->reply.streams, err) || !sampling_parse_draws(body, arena, sampling, err))
        return false;
    if (sampling->top_p == 0) /* in these APIs, that leaves the likeliest token */
        sampling->top_p = FLT_MIN;
    return read_stop_strings(json_member(body, stop_key), arena, sampling, err) || fail_within(err, "%s", stop_key);
}

bool parsing_read_name(const json_t *object, const char *key, const char **out, struct error *err)
{
    return field_require(object, key, err) && field_name(object, key, MAX_NAME_SIZE, out, err) &&
           (**out || fail(err, ERROR_USER, "%s is empty", key));
}

/* Appends to a list that is made for its first item, and takes ownership of the item. */
static bool append(json_t **list, json_t *item, struct error *err)
{
    *list = *list ? *list : json_array();
    return json_array_append_new(*list, item) == 0 || fail_out_of_memory(err);
}

bool message_list_add_call(struct message_list *list, const char *id, const char *name, json_t *arguments,
                           struct error *err)
{
    list->tool_names = list->tool_names ? list->tool_names : json_object();
    return append(&list->tool_calls,
                  json_pack("{ss ss s{ss so}}", "id", id, "type", "function", "function", "name", name, "arguments",
                            arguments),
                  err) &&
           (json_object_set_new(list->tool_names, id, json_string(name)) == 0 || fail_out_of_memory(err));
}

bool message_list_add(struct message_list *list, json_t *message, struct error *err)
{
    const char *call = json_string_value(json_object_get(message, "tool_call_id"));
    json_t *name = call ? json_object_get(list->tool_names, call) : NULL;
    bool ok = append(&list->messages, message, err) &&
              ((!name || json_object_set(message, "name", name) == 0) || fail_out_of_memory(err)) &&
              ((!list->tool_calls || json_object_set(message, "tool_calls", list->tool_calls) == 0) ||
               fail_out_of_memory(err));
    json_decref(list->tool_calls);
    list->tool_calls = NULL;
    return ok;
}

bool message_list_finish(struct message_list *list, bool ok, struct conversation *out, struct error *err)
{
    out->messages = list->messages;
    json_decref(list->tool_calls);
    json_decref(list->tool_names);
    return ok && (out->messages || fail(err, ERROR_USER, "messages is empty"));
}

static bool set_default(json_t *object, const char *key, json_t *value)
{
    bool ok = json_member(object, key) || json_object_set(object, key, value) == 0;
    json_decref(value);
    return ok;
}

/* Templates print a tool's JSON, so its fields keep their order. Many templates need all three. */
bool parsing_add_tool(json_t *function, struct conversation *out, struct error *err)
{
    const char *name, *description;
    json_t *parameters;
    return append(&out->tools, json_pack("{ss so}", "type", "function", "function", function), err) &&
           (json_array_size(out->tools) <= MAX_TOOLS ||
            fail(err, ERROR_USER, "a request may have %d tools at most", MAX_TOOLS)) &&
           parsing_read_name(function, "name", &name, err) && field_text(function, "description", &description, err) &&
           field_object(function, "parameters", &parameters, err) &&
           ((set_default(function, "description", json_string("")) &&
             set_default(function, "parameters", json_pack("{ss s{}}", "type", "object", "properties"))) ||
            fail_out_of_memory(err));
}

bool parsing_check_tool_choice(const struct conversation *conversation, struct error *err)
{
    const json_t *tool;
    size_t index;
    json_array_foreach (conversation->tools, index, tool)
        if (!conversation->required_tool ||
            text_equal(conversation->required_tool,
                       json_string_value(json_member(json_member(tool, "function"), "name"))))
            return true;
    if (conversation->required_tool)
        return fail(err, ERROR_USER, "tool_choice names \"%.100s\", which is not among the tools",
                    conversation->required_tool);
    return conversation->tool_choice != TOOL_CHOICE_REQUIRED ||
           fail(err, ERROR_USER, "tool_choice asks for a call, but there are no tools");
}
