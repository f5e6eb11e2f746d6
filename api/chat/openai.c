/* Parses the bodies of OpenAI's /chat/completions and /completions. Fields that OpenAI lacks have vLLM's names. */
#include "api/chat/content_reader.h"
#include "api/chat/openai_reply.h"
#include "api/chat/parsing.h"
#include "api/codec/fields.h"
#include "api/codec/sampling.h"
#include "base/json.h"
#include "base/text.h"

#include <limits.h>

#define DEFAULT_COMPLETION_TOKENS 16
#define MAX_ARGUMENTS_MEMORY (256 * MIB) /* for the arguments of all of a conversation's tool calls, once parsed */

/* clang-format off */
static const struct known_field common_fields[] = {
    {"model"}, {"stream"}, {"stream_options"}, {"max_tokens"}, {"n"}, {"seed"}, {"stop"}, {"stop_token_ids"},
    {"ignore_eos"}, {"temperature"}, {"top_p"}, {"top_k"}, {"min_p"}, {"repetition_penalty"}, {"presence_penalty"},
    {"frequency_penalty"}, {"logit_bias"}, {"logprobs"}, {"skip_special_tokens"}, {"return_token_ids"},
    {"response_format", "{\"type\":\"text\"}"}, {"best_of", "1"},
    /* These cannot change a reply. */
    {"user"}, {"metadata"}, {"store"}, {"service_tier"}, {"safety_identifier"}, {"prompt_cache_key"},
    {"prompt_cache_options"}, {"prompt_cache_retention"}, {"prediction"},
    {0},
};
static const struct known_field chat_fields[] = {
    {"messages"}, {"max_completion_tokens"}, {"top_logprobs"}, {"tools"}, {"tool_choice"}, {"parallel_tool_calls"},
    {"reasoning_effort"}, {"separate_reasoning"}, {"chat_template_kwargs"}, {"continue_final_message"},
    {"add_generation_prompt"}, {"modalities", "[\"text\"]"}, {"verbosity", "\"medium\""}, {"echo", "false"},
    {0},
};
static const struct known_field completion_fields[] = {
    {"prompt"}, {"echo"}, {"add_special_tokens"}, {"suffix", "\"\""}, {0},
};
static const struct known_field function_fields[] = {
    {"name"}, {"description"}, {"parameters"}, {"strict", "false"}, {0},
};
/* clang-format on */

static bool read_common(const json_t *body, const struct known_field *own_fields, struct arena *arena,
                        struct chat_request *out, struct error *err)
{
    struct sampling_params *sampling = &out->sampling;
    json_t *stream_options = NULL, *stop_tokens = NULL;
    bool ignores_end = false, skips_special = true;
    if (!fields_refuse_unknown(body, common_fields, own_fields, err) ||
        !parsing_read_common(body, "stop", arena, out, err) ||
        !field_int(body, "n", 1, SAMPLING_MAX_COMPLETIONS, &sampling->completion_count, err) ||
        !field_list(body, "stop_token_ids", &stop_tokens, err) || !field_bool(body, "ignore_eos", &ignores_end, err) ||
        !field_bool(body, "skip_special_tokens", &skips_special, err) ||
        !field_bool(body, "return_token_ids", &out->reply.lists_token_ids, err) ||
        !field_object(body, "stream_options", &stream_options, err) ||
        !field_bool(stream_options, "include_usage", &out->reply.streams_usage, err))
        return false;
    sampling->stops_at_end_token = !ignores_end;
    out->reply.keeps_special_tokens = !skips_special;
    if (json_array_size(stop_tokens) > SAMPLING_MAX_STOPS)
        return fail(err, ERROR_USER, "stop_token_ids may have %d tokens at most", SAMPLING_MAX_STOPS);
    return sampling_parse_tokens(stop_tokens, arena, &sampling->stop_tokens, &sampling->stop_token_count, err) ||
           fail_within(err, "stop_token_ids");
}

/* /completions. */

bool openai_parse_completion(const json_t *body, struct arena *arena, struct chat_request *out, struct error *err)
{
    struct sampling_params *sampling = &out->sampling;
    out->reply.shape = &openai_completion_shape;
    out->reply.lists_logprobs = json_member(body, "logprobs");
    out->adds_start_tokens = true;
    if (!read_common(body, completion_fields, arena, out, err))
        return false;
    sampling->max_tokens = DEFAULT_COMPLETION_TOKENS;
    if (!field_int(body, "max_tokens", 0, INT_MAX, &sampling->max_tokens, err) ||
        !field_int(body, "logprobs", 0, SAMPLING_MAX_WIDTH, &sampling->completion_top, err) ||
        !field_bool(body, "echo", &out->reply.echoes, err) ||
        !field_bool(body, "add_special_tokens", &out->adds_start_tokens, err) || !field_require(body, "prompt", err))
        return false;
    json_t *prompt = json_member(body, "prompt");
    bool is_batch = json_array_size(prompt) > 0 && !json_is_number(json_array_get(prompt, 0));
    if (is_batch && json_array_size(prompt) > CHAT_MAX_PROMPTS)
        return fail(err, ERROR_USER, "prompt may be a list of %d prompts at most", CHAT_MAX_PROMPTS);
    out->prompts = is_batch ? json_incref(prompt) : json_pack("[O]", prompt);
    return out->prompts || fail(err, ERROR_SERVER, "out of memory");
}

/* /chat/completions. */

struct message_reader {
    struct message_list list;
    struct content_reader contents;
    size_t memory_left; /* for the arguments of tool calls */
};

/* Returns a new reference to the object. The API has it as JSON text, and some clients send it as it is. */
static json_t *read_arguments(struct message_reader *reader, json_t *value, struct error *err)
{
    if (json_is_object(value))
        return json_incref(value);
    struct buffer text = {(uint8_t *)json_string_value(value), json_string_length(value)};
    size_t memory = 0;
    json_t *arguments =
        !value || json_is_string(value) ? fields_parse(&text, JSON_ALLOW_NUL, reader->memory_left, &memory, err) : NULL;
    reader->memory_left -= memory;
    if (!arguments && ((value && !json_is_string(value)) || err->kind == ERROR_USER))
        error_set(err, ERROR_USER,
                  "arguments must be the text of a JSON object, and take at most %s in all once parsed",
                  text_size(MAX_ARGUMENTS_MEMORY).text);
    return arguments;
}

/* Reads the wrapper {"type": "function", "function": {...}} of a tool, a call or a choice. */
static bool read_function(const json_t *wrapper, json_t **function, struct error *err)
{
    static const char *const types[] = {"function", NULL};
    int type;
    return field_word(wrapper, "type", types, &type, err) && field_require(wrapper, "function", err) &&
           field_object(wrapper, "function", function, err);
}

static bool read_call(struct message_reader *reader, const json_t *call, struct error *err)
{
    json_t *function, *arguments;
    const char *id, *name;
    return read_function(call, &function, err) && parsing_read_name(call, "id", &id, err) &&
           parsing_read_name(function, "name", &name, err) &&
           (arguments = read_arguments(reader, json_member(function, "arguments"), err)) &&
           message_list_add_call(&reader->list, id, name, arguments, err);
}

/* Reads what only the assistant's message has. `reasoning` is set to a borrowed string, or NULL. */
static bool read_assistant(struct message_reader *reader, const json_t *message, json_t **reasoning, struct error *err)
{
    const char *key = json_member(message, "reasoning_content") ? "reasoning_content" : "reasoning";
    const json_t *refusal = json_member(message, "refusal"), *call;
    json_t *calls = NULL;
    size_t index;
    *reasoning = json_member(message, key);
    if (*reasoning && !json_is_string(*reasoning))
        return fail(err, ERROR_USER, "%s must be a string", key);
    if (json_member(message, "function_call") || json_member(message, "audio"))
        return fail(err, ERROR_USER, "%s is not supported by this server",
                    json_member(message, "audio") ? "audio" : "function_call");
    if ((refusal && !content_reader_add_text(&reader->contents.content, refusal, "refusal", err)) ||
        !field_list(message, "tool_calls", &calls, err))
        return false;
    json_array_foreach (calls, index, call)
        if (!read_call(reader, call, err))
            return fail_within(err, "tool_calls[%zu]", index);
    return true;
}

/* Other fields are left aside, because clients send back the messages that they got, with additions of their own. */
static bool read_message(struct message_reader *reader, const json_t *message, const char *place, struct error *err)
{
    static const char *const roles[] = {"assistant", "tool", "system", "developer", "user", NULL};
    enum { ASSISTANT, TOOL };
    const char *name = NULL, *call = NULL;
    json_t *reasoning = NULL;
    int role;
    return field_require(message, "role", err) && field_word(message, "role", roles, &role, err) &&
           (role == ASSISTANT ||
            (field_require(message, "content", err) && content_reader_refuse_image_list(message, err))) &&
           content_reader_add(&reader->contents, message, place, "content", err) &&
           field_text(message, "name", &name, err) &&
           (role != TOOL || parsing_read_name(message, "tool_call_id", &call, err)) &&
           (role != ASSISTANT || read_assistant(reader, message, &reasoning, err)) &&
           message_list_add(&reader->list,
                            json_pack("{ss so ss* ss* sO*}", "role", roles[role], "content",
                                      content_builder_take(&reader->contents.content), "name", name, "tool_call_id",
                                      call, "reasoning_content", reasoning),
                            err);
}

static bool read_messages(const json_t *body, struct arena *arena, struct chat_request *request, struct error *err)
{
    struct message_reader reader = {.contents = {&openai_image_part, arena, &request->images},
                                    .memory_left = MAX_ARGUMENTS_MEMORY};
    struct conversation *out = &request->conversation;
    json_t *messages = NULL;
    bool ok = field_require(body, "messages", err) && field_list(body, "messages", &messages, err);
    for (size_t i = 0; ok && i < json_array_size(messages); i++) {
        char place[PART_NAME_SIZE];
        text_format(place, sizeof place, "messages[%zu]", i);
        ok = read_message(&reader, json_array_get(messages, i), place, err) || fail_within(err, "%s", place);
    }
    content_builder_free(&reader.contents.content);
    if (!message_list_finish(&reader.list, ok, out, err) ||
        !field_bool(body, "continue_final_message", &out->continues_last, err))
        return false;
    bool begins_turn = !out->continues_last;
    const json_t *last = json_array_get(out->messages, json_array_size(out->messages) - 1);
    if (out->continues_last && !text_equal(json_string_value(json_member(last, "role")), "assistant"))
        return fail(err, ERROR_USER, "continue_final_message needs a last message from the assistant");
    return field_bool(body, "add_generation_prompt", &begins_turn, err) &&
           (begins_turn != out->continues_last ||
            fail(err, ERROR_USER, "add_generation_prompt must be the opposite of continue_final_message"));
}

static bool read_tools(const json_t *body, struct conversation *out, struct error *err)
{
    static const char *const choices[] = {
        [TOOL_CHOICE_AUTO] = "auto", [TOOL_CHOICE_NONE] = "none", [TOOL_CHOICE_REQUIRED] = "required", NULL};
    json_t *tools = NULL, *named = json_member(body, "tool_choice"), *tool, *function;
    size_t index;
    if (!field_list(body, "tools", &tools, err))
        return false;
    json_array_foreach (tools, index, tool)
        if (!read_function(tool, &function, err) || !fields_refuse_unknown(function, function_fields, NULL, err) ||
            !parsing_add_tool(json_incref(function), out, err))
            return fail_within(err, "tools[%zu]", index);
    int choice = json_is_object(named) ? TOOL_CHOICE_REQUIRED : TOOL_CHOICE_AUTO;
    if (json_is_object(named) &&
        (!read_function(named, &function, err) || !parsing_read_name(function, "name", &out->required_tool, err)))
        return fail_within(err, "tool_choice");
    if (!json_is_object(named) && !field_word(body, "tool_choice", choices, &choice, err))
        return false;
    out->tool_choice = (enum tool_choice)choice;
    return parsing_check_tool_choice(out, err);
}

static bool read_reasoning(const json_t *body, struct chat_request *out, struct error *err)
{
    struct conversation *conversation = &out->conversation;
    const char *effort = NULL;
    if (!field_text(body, "reasoning_effort", &effort, err))
        return false;
    bool is_off = text_equal(effort, "none");
    conversation->reasoning = is_off ? REASONING_OFF : effort ? REASONING_ON : REASONING_DEFAULT;
    conversation->effort = is_off ? NULL : effort;
    return field_bool(body, "separate_reasoning", &out->reply.separates_reasoning, err) &&
           field_object(body, "chat_template_kwargs", &conversation->template_variables, err);
}

bool openai_parse_chat_completion(const json_t *body, struct arena *arena, struct chat_request *out, struct error *err)
{
    struct sampling_params *sampling = &out->sampling;
    bool allows_several_calls = true;
    out->reply.shape = &openai_chat_shape;
    if (!read_common(body, chat_fields, arena, out, err) ||
        !field_int(body, "max_tokens", 1, INT_MAX, &sampling->max_tokens, err))
        return false;
    int max_tokens = sampling->max_tokens == SAMPLING_TO_CONTEXT_END ? INT_MAX : sampling->max_tokens;
    if (!field_int(body, "max_completion_tokens", 1, INT_MAX, &sampling->max_tokens, err) ||
        !field_bool(body, "logprobs", &out->reply.lists_logprobs, err) ||
        !field_int(body, "top_logprobs", 0, SAMPLING_MAX_WIDTH, &sampling->completion_top, err) ||
        !field_bool(body, "parallel_tool_calls", &allows_several_calls, err) || !read_messages(body, arena, out, err) ||
        !read_tools(body, &out->conversation, err) || !read_reasoning(body, out, err))
        return false;
    sampling->max_tokens = MIN(sampling->max_tokens, max_tokens); /* both fields are limits */
    out->reply.ends_after_tool_call = !allows_several_calls || out->conversation.required_tool;
    return out->reply.lists_logprobs || sampling->completion_top == 0 ||
           fail(err, ERROR_USER, "top_logprobs needs logprobs to be true");
}
