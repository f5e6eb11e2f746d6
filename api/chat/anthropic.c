/* Parses the bodies of Anthropic's /messages and /messages/count_tokens. */
#include "api/chat/anthropic_reply.h"
#include "api/chat/content_reader.h"
#include "api/chat/parsing.h"
#include "api/codec/fields.h"
#include "base/json.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

#define BILLING_PREFIX "x-anthropic-billing-header:"

/* clang-format off */
static const struct known_field message_fields[] = {
    {"model"}, {"messages"}, {"system"}, {"max_tokens"}, {"stream"}, {"stop_sequences"}, {"tools"}, {"tool_choice"},
    {"thinking"}, {"output_config"}, {"temperature"}, {"top_p"}, {"top_k"},
    /* Anthropic lacks these. */
    {"seed"}, {"min_p"}, {"repetition_penalty"}, {"presence_penalty"}, {"frequency_penalty"}, {"logit_bias"},
    {"chat_template_kwargs"},
    /* These cannot change a reply. Claude Code sends that context_management, which removes nothing. */
    {"metadata"}, {"service_tier"}, {"speed"}, {"cache_control"}, {"user_profile_id"}, {"workspace_id"},
    {"context_management", "{\"edits\":[{\"keep\":\"all\",\"type\":\"clear_thinking_20251015\"}]}"},
    {0},
};
static const struct known_field tool_fields[] = {
    {"type"}, {"name"}, {"description"}, {"input_schema"}, {"cache_control"}, {"eager_input_streaming"},
    {"strict", "false"}, {"defer_loading", "false"}, {0},
};
static const struct known_field thinking_fields[] = {{"type"}, {"budget_tokens"}, {"display"}, {0}};
static const struct known_field output_fields[] = {{"effort"}, {0}};
/* clang-format on */

static const char *const roles[] = {"user", "assistant", "system", NULL};
enum role { ROLE_USER, ROLE_ASSISTANT, ROLE_SYSTEM };

/* Consecutive messages of one role are one turn. A tool's result is a block of the user's turn in this API, and a
 * message of its own in a conversation. */
struct turn_reader {
    struct message_list list;
    enum role role;
    bool is_open; /* the turn has blocks that are in no message yet */
    struct content_reader contents;
    struct content_builder reasoning;

    /* The blocks of the message that is being read, and the index of the present one. */
    struct part_list blocks;
    size_t block;
};

static bool end_turn(struct turn_reader *reader, struct error *err)
{
    if (!reader->is_open)
        return true;
    reader->is_open = false;
    const char *role = roles[reader->role];
    json_t *content = content_builder_take(&reader->contents.content);
    return message_list_add(&reader->list,
                            !content_builder_is_empty(&reader->reasoning)
                                ? json_pack("{ss so so}", "role", role, "content", content, "reasoning_content",
                                            content_builder_take(&reader->reasoning))
                                : json_pack("{ss so}", "role", role, "content", content),
                            err);
}

static bool read_text_or_image(struct turn_reader *reader, const json_t *block, struct error *err)
{
    (void)block;
    reader->is_open = true;
    return content_reader_add_part(&reader->contents, &reader->blocks, reader->block, err);
}

static bool read_thinking_block(struct turn_reader *reader, const json_t *block, struct error *err)
{
    reader->is_open = true;
    return content_reader_add_text(&reader->reasoning, json_member(block, "thinking"), "thinking", err);
}

static bool read_tool_use(struct turn_reader *reader, const json_t *block, struct error *err)
{
    const char *id, *name;
    json_t *input;
    reader->is_open = true;
    return parsing_read_name(block, "id", &id, err) && parsing_read_name(block, "name", &name, err) &&
           field_require(block, "input", err) && field_object(block, "input", &input, err) &&
           message_list_add_call(&reader->list, id, name, json_incref(input), err);
}

/* Chat templates have no field for a failed call, so its text says so. */
static bool read_tool_result(struct turn_reader *reader, const json_t *block, struct error *err)
{
    static const char error_line[] = "Error:";
    const char *id;
    bool is_error = false;
    char place[PART_NAME_SIZE];
    text_format(place, sizeof place, "%s: content[%zu]", reader->blocks.owner, reader->block);
    return parsing_read_name(block, "tool_use_id", &id, err) && field_bool(block, "is_error", &is_error, err) &&
           end_turn(reader, err) &&
           buffer_append(&reader->contents.content.text, error_line, is_error ? strlen(error_line) : 0, err) &&
           content_reader_add(&reader->contents, block, place, "content", err) &&
           message_list_add(&reader->list,
                            json_pack("{ss so ss}", "role", "tool", "content",
                                      content_builder_take(&reader->contents.content), "tool_call_id", id),
                            err);
}

static bool read_block(struct turn_reader *reader, const json_t *block, struct error *err)
{
    static const struct {
        const char *type;
        enum role role;
        bool (*read)(struct turn_reader *reader, const json_t *block, struct error *err);
    } kinds[] = {
        {"text", ROLE_USER, read_text_or_image},           {"image", ROLE_USER, read_text_or_image},
        {"tool_result", ROLE_USER, read_tool_result},      {"text", ROLE_ASSISTANT, read_text_or_image},
        {"thinking", ROLE_ASSISTANT, read_thinking_block}, {"tool_use", ROLE_ASSISTANT, read_tool_use},
        {"text", ROLE_SYSTEM, read_text_or_image},
    };
    const char *type;
    if (!parsing_read_name(block, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i].role == reader->role && text_equal(kinds[i].type, type))
            return kinds[i].read(reader, block, err);
    char known[64] = "";
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i].role == reader->role)
            text_append(known, sizeof known, "%s\"%s\"", *known ? " or " : "", kinds[i].type);
    return fail(err, ERROR_USER, "type \"%.100s\" is not supported in a message of the %s: it must be %s", type,
                roles[reader->role], known);
}

static bool read_message(struct turn_reader *reader, const json_t *message, const char *place, struct error *err)
{
    const json_t *content = json_member(message, "content"), *block;
    int role;
    if (!field_require(message, "role", err) || !field_word(message, "role", roles, &role, err) ||
        !field_require(message, "content", err) ||
        (role != ROLE_ASSISTANT && !content_reader_refuse_image_list(message, err)) ||
        (role != (int)reader->role && !end_turn(reader, err)))
        return false;
    reader->role = (enum role)role;
    if (json_array_size(content) == 0) {
        reader->is_open = true;
        return content_reader_add(&reader->contents, message, place, "content", err);
    }
    reader->blocks = content_reader_open_list(&reader->contents, content, place);
    json_array_foreach (content, reader->block, block)
        if (!read_block(reader, block, err))
            return fail_within(err, "content[%zu]", reader->block);
    return true;
}

/* Claude Code puts a block for Anthropic's billing first. It is not meant for the model, and it changes with each
 * request, so the prefix cache could reuse nothing after it. */
static bool read_system(const json_t *body, struct content_reader *reader, struct error *err)
{
    struct buffer *text = &reader->content.text;
    if (!content_reader_add(reader, body, "the body", "system", err))
        return false;
    const json_t *first = json_member(json_array_get(json_member(body, "system"), 0), "text");
    if (first && text_starts_with(json_string_value(first), BILLING_PREFIX)) {
        size_t dropped = MIN(json_string_length(first) + strlen("\n"), text->size);
        text->size -= dropped;
        memmove(text->data, text->data + dropped, text->size);
    }
    return true;
}

static bool read_messages(const json_t *body, struct arena *arena, struct chat_request *request, struct error *err)
{
    struct turn_reader reader = {.role = ROLE_SYSTEM, .contents = {NULL, arena, &request->images}};
    struct conversation *out = &request->conversation;
    json_t *messages = NULL;
    bool ok = read_system(body, &reader.contents, err) && field_require(body, "messages", err) &&
              field_list(body, "messages", &messages, err);
    reader.is_open = !content_builder_is_empty(&reader.contents.content) && json_array_size(messages) > 0;
    reader.contents.image_form = &anthropic_image_part; /* `system` has only text */
    for (size_t i = 0; ok && i < json_array_size(messages); i++) {
        char place[PART_NAME_SIZE];
        text_format(place, sizeof place, "messages[%zu]", i);
        ok = read_message(&reader, json_array_get(messages, i), place, err) || fail_within(err, "%s", place);
    }
    out->continues_last = reader.role == ROLE_ASSISTANT;
    ok = ok && end_turn(&reader, err);
    content_builder_free(&reader.contents.content);
    content_builder_free(&reader.reasoning);
    return message_list_finish(&reader.list, ok, out, err);
}

static bool read_tool_choice(const json_t *choice, struct chat_request *out, struct error *err)
{
    static const char *const types[] = {
        [TOOL_CHOICE_AUTO] = "auto", [TOOL_CHOICE_NONE] = "none", [TOOL_CHOICE_REQUIRED] = "any", "tool", NULL};
    struct conversation *conversation = &out->conversation;
    int type;
    if (!field_require(choice, "type", err) || !field_word(choice, "type", types, &type, err) ||
        !field_bool(choice, "disable_parallel_tool_use", &out->reply.ends_after_tool_call, err))
        return false;
    conversation->tool_choice = (enum tool_choice)MIN(type, TOOL_CHOICE_REQUIRED);
    if (!text_equal(types[type], "tool"))
        return true;
    out->reply.ends_after_tool_call = true;
    return parsing_read_name(choice, "name", &conversation->required_tool, err);
}

static bool read_tools(const json_t *body, struct chat_request *out, struct error *err)
{
    static const char *const types[] = {"custom", NULL};
    json_t *tools = NULL, *choice = NULL, *tool, *schema;
    size_t index;
    int type;
    if (!field_list(body, "tools", &tools, err) || !field_object(body, "tool_choice", &choice, err))
        return false;
    json_array_foreach (tools, index, tool)
        if (!field_word(tool, "type", types, &type, err) || !fields_refuse_unknown(tool, tool_fields, NULL, err) ||
            !field_object(tool, "input_schema", &schema, err) ||
            !parsing_add_tool(json_pack("{sO* sO* sO*}", "name", json_member(tool, "name"), "description",
                                        json_member(tool, "description"), "parameters",
                                        json_member(tool, "input_schema")),
                              &out->conversation, err))
            return fail_within(err, "tools[%zu]", index);
    return (!choice || read_tool_choice(choice, out, err) || fail_within(err, "tool_choice")) &&
           parsing_check_tool_choice(&out->conversation, err);
}

static bool read_thinking(const json_t *thinking, struct chat_request *out, struct error *err)
{
    static const char *const types[] = {"disabled", "enabled", "adaptive", NULL};
    static const enum reasoning_choice choices[] = {REASONING_OFF, REASONING_ON, REASONING_IF_CAPABLE};
    static const char *const displays[] = {"summarized", "omitted", NULL};
    int type, display = 0;
    if (!fields_refuse_unknown(thinking, thinking_fields, NULL, err) || !field_require(thinking, "type", err) ||
        !field_word(thinking, "type", types, &type, err) || !field_word(thinking, "display", displays, &display, err) ||
        !field_int(thinking, "budget_tokens", 1, INT_MAX, &out->sampling.reasoning_budget.tokens, err))
        return false;
    out->conversation.reasoning = choices[type];
    out->conversation.effort = choices[type] == REASONING_OFF ? NULL : out->conversation.effort;
    out->reply.hides_reasoning = text_equal(displays[display], "omitted");
    return true;
}

static bool read_reasoning(const json_t *body, struct chat_request *out, struct error *err)
{
    json_t *thinking = NULL, *output = NULL;
    if (!field_object(body, "thinking", &thinking, err) || !field_object(body, "output_config", &output, err) ||
        !field_object(body, "chat_template_kwargs", &out->conversation.template_variables, err))
        return false;
    if (!fields_refuse_unknown(output, output_fields, NULL, err) ||
        !field_text(output, "effort", &out->conversation.effort, err))
        return fail_within(err, "output_config");
    return !thinking || read_thinking(thinking, out, err) || fail_within(err, "thinking");
}

bool anthropic_parse_token_count(const json_t *body, struct arena *arena, struct chat_request *out, struct error *err)
{
    out->reply.shape = &anthropic_shape;
    return fields_refuse_unknown(body, message_fields, NULL, err) &&
           parsing_read_common(body, "stop_sequences", arena, out, err) && read_messages(body, arena, out, err) &&
           read_tools(body, out, err) && read_reasoning(body, out, err);
}

bool anthropic_parse_message(const json_t *body, struct arena *arena, struct chat_request *out, struct error *err)
{
    return anthropic_parse_token_count(body, arena, out, err) && field_require(body, "max_tokens", err) &&
           field_int(body, "max_tokens", 1, INT_MAX, &out->sampling.max_tokens, err);
}
