#include "base/text.h"
#include "text/chat/adapt.h"
#include "text/chat/arguments.h"
#include "text/chat/cursor.h"
#include "text/chat/images.h"
#include "text/chat/reasoning.h"
#include "text/chat/reply_setup.h"
#include "text/chat/typescript.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct builder {
    const struct chat_format *format;
    const struct chat_template *template;
    const struct conversation *conversation;
    json_t *tools;          /* those that the model may call, or NULL */
    const json_t *settings; /* the variables for reasoning, or NULL */
    struct marked_text text;
    struct buffer *images; /* see struct chat_prompt */
    struct reply_setup *reply;
    struct error *err;
};

static const json_t *last_message(const struct conversation *conversation)
{
    return json_array_get(conversation->messages, json_array_size(conversation->messages) - 1);
}

static bool is_reserved(const struct chat_template *template, const char *name)
{
    static const char *const reserved[] = {"messages",          "tools",     "add_generation_prompt",
                                           TYPESCRIPT_VARIABLE, "bos_token", "eos_token",
                                           "unk_token",         "sep_token", "pad_token",
                                           "mask_token",        "cls_token"};
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (text_equal(name, reserved[i]))
            return true;
    return json_object_get(template->special_tokens, name);
}

static bool add_client_variables(const struct builder *builder, json_t *variables)
{
    const char *name;
    json_t *value;
    json_object_foreach (builder->conversation->template_variables, name, value) {
        const json_t *setting = json_object_get(builder->settings, name);
        if (is_reserved(builder->template, name))
            return fail(builder->err, ERROR_USER, "chat_template_kwargs may not set %s", name);
        if (setting && !json_equal(setting, value))
            return fail(builder->err, ERROR_USER,
                        "chat_template_kwargs.%s contradicts the request's own setting of reasoning: give only one",
                        name);
        if (!setting && !chat_check_memory(json_object_set(variables, name, value) == 0, builder->err))
            return false;
    }
    return true;
}

/* Some templates drop or rewrite the reasoning in a content. All may trim it. */
static bool check_content_is_shown(const struct builder *builder)
{
    const json_t *content = json_object_get(last_message(builder->conversation), "content");
    struct cursor cursor = {json_string_value(content), json_string_length(content)};
    cursor_skip_space(&cursor);
    while (cursor.size > cursor.at && isspace((unsigned char)cursor.text[cursor.size - 1]))
        cursor.size--;
    return cursor.at == cursor.size ||
           (builder->text.bytes.size > 0 && memmem(builder->text.bytes.data, builder->text.bytes.size,
                                                   cursor.text + cursor.at, cursor.size - cursor.at)) ||
           fail(builder->err, ERROR_USER, "the last message cannot be continued, because the chat template changes it");
}

/* Sets *is_refused if it is the template that fails. */
static bool try_to_render(struct builder *builder, const struct conversation *conversation, json_t *tools,
                          bool *is_refused)
{
    struct error *err = builder->err;
    struct insertions insertions = {0};
    json_t *variables = json_object();
    builder->images->size = 0;
    bool ok =
        chat_check_memory(variables, err) && add_client_variables(builder, variables) &&
        adapt_conversation(builder->format, builder->template, conversation, tools, variables, &insertions, err) &&
        images_list(builder->template, json_object_get(variables, "messages"), builder->images, err);
    if (ok && !chat_template_render(builder->template, variables, builder->settings, !conversation->continues_last,
                                    &builder->text, err)) {
        *is_refused = err->kind == ERROR_USER;
        ok = fail_within(err, "the model's chat template cannot render these messages");
    }
    ok = ok && insertions_apply(&insertions, &builder->text, err);
    json_decref(variables);
    insertions_free(&insertions);
    return ok;
}

/* If there is nothing to repair, the template's refusal stands. */
static bool render_repaired(struct builder *builder)
{
    struct conversation repaired = *builder->conversation;
    json_t *tools = json_incref(builder->tools);
    json_incref(repaired.messages);
    marked_text_free(&builder->text);
    bool ok = adapt_repair(builder->format, builder->template, &repaired.messages, &tools, builder->err) &&
              (!json_equal(repaired.messages, builder->conversation->messages) ||
               (tools && !json_equal(tools, builder->tools))) &&
              try_to_render(builder, &repaired, tools, &(bool){false});
    json_decref(repaired.messages);
    json_decref(tools);
    return ok;
}

static bool render(struct builder *builder)
{
    const struct conversation *conversation = builder->conversation;
    if (conversation->continues_last && json_object_get(last_message(conversation), "tool_calls"))
        return fail(builder->err, ERROR_USER, "the last message cannot be continued, because it has tool calls");
    const json_t *content = json_object_get(last_message(conversation), "content");
    if (conversation->continues_last && content_has_images(content))
        return fail(builder->err, ERROR_USER, "%s: the last message cannot be continued, because it has an image",
                    content_first_image(content).name);
    bool is_refused = false;
    return (try_to_render(builder, conversation, builder->tools, &is_refused) ||
            (is_refused && render_repaired(builder))) &&
           (!conversation->continues_last || check_content_is_shown(builder));
}

/* Returns whether the template's own text ends with this marker, and perhaps newlines. */
static bool ends_with_marker(const struct marked_text *text, const char *marker)
{
    size_t end = text->bytes.size, size = strlen(marker), mark_count = text->marks.size / sizeof(struct text_range);
    while (end > 0 && text->bytes.data[end - 1] == '\n')
        end--;
    return end >= size && memcmp(text->bytes.data + end - size, marker, size) == 0 &&
           (mark_count == 0 || ((const struct text_range *)text->marks.data)[mark_count - 1].end <= end - size);
}

/* Sets the parser's state at the end of the rendered text, or before the content that the reply continues. */
static bool find_start(struct builder *builder)
{
    struct reply_setup *reply = builder->reply;
    const struct reasoning_syntax *markers = reply->syntax.reasoning;
    bool continues = builder->conversation->continues_last;
    const json_t *content = continues ? json_object_get(last_message(builder->conversation), "content") : NULL;
    if (reply_syntax_has_channels(&reply->syntax))
        reply->state = continues ? REPLY_IN_CONTENT : REPLY_IN_HEADER;
    else if (!markers || ends_with_marker(&builder->text, markers->close))
        reply->state = REPLY_BEFORE_ANSWER;
    else
        reply->state = ends_with_marker(&builder->text, markers->open) ? REPLY_IN_REASONING : REPLY_BEFORE_REASONING;
    return buffer_append(&reply->prefix, json_string_value(content), json_string_length(content), builder->err);
}

/* Returns the state at the end of the whole prompt, as far as reasoning goes. */
static enum reply_state reasoning_state(const struct reply_setup *reply)
{
    if (reply->state != REPLY_BEFORE_REASONING || reply->prefix.size == 0)
        return reply->state;
    struct cursor cursor = {(const char *)reply->prefix.data, reply->prefix.size};
    return cursor_take(&cursor, reply->syntax.reasoning->open) &&
                   !cursor_find(&cursor, &reply->syntax.reasoning->close, 1)
               ? REPLY_IN_REASONING
               : REPLY_IN_CONTENT;
}

/* Writes the start of the reply for the model. */
static bool prefill_bytes(struct builder *builder, const char *text, size_t size)
{
    return insertions_write_own(&builder->text, text, size, builder->err) &&
           buffer_append(&builder->reply->prefix, text, size, builder->err);
}

static bool prefill(struct builder *builder, const char *text)
{
    return prefill_bytes(builder, text, strlen(text));
}

static bool prefill_newlines(struct builder *builder, int count)
{
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = prefill(builder, "\n");
    return ok;
}

/* Leaves out a last character that tokenizers join to what follows, so that the model can write its usual token. */
static bool prefill_open_ended(struct builder *builder, const char *text)
{
    size_t size = strlen(text);
    return prefill_bytes(builder, text, size - (size > 0 && strchr(" =.", text[size - 1])));
}

static bool end_reasoning_and_content(struct builder *builder)
{
    struct reply_setup *reply = builder->reply;
    const struct reasoning_syntax *markers = reply->syntax.reasoning;
    enum reply_state state = reasoning_state(reply);
    if (reply_syntax_has_channels(&reply->syntax))
        return state == REPLY_IN_HEADER || prefill(builder, HARMONY_END HARMONY_START "assistant");
    if (state == REPLY_BEFORE_REASONING && builder->template->reasoning.writes_empty_block) {
        if (!prefill(builder, markers->open) || !prefill_newlines(builder, reply->syntax.newlines.after_open))
            return false;
        state = REPLY_IN_REASONING;
    }
    if (state == REPLY_IN_REASONING)
        return prefill_newlines(builder, reply->syntax.newlines.before_close) && prefill(builder, markers->close) &&
               prefill_newlines(builder, reply->syntax.newlines.after_close);
    return reply->prefix.size == 0 ||
           (prefill_newlines(builder, reply->syntax.newlines.before_call) &&
            (!reply->syntax.calls->may_be_bare || prefill(builder, reply->syntax.calls->open)));
}

static size_t count_calls(const json_t *messages)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(messages); i++)
        count += json_array_size(json_object_get(json_array_get(messages, i), "tool_calls"));
    return count;
}

static bool has_required_parameter(const json_t *tools, const char *name)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (text_equal(json_string_value(json_object_get(function, "name")), name))
            return json_array_size(json_object_get(json_object_get(function, "parameters"), "required")) > 0;
    }
    return false;
}

/* Ends the prompt with the opening of a call, and with the function's name if only one may be called. */
static bool force_call(struct builder *builder)
{
    const struct call_example *example = &builder->template->example;
    const struct call_syntax *syntax = builder->reply->syntax.calls;
    const char *name = builder->conversation->required_tool, *after_name = example->after_name;
    if (!name && json_array_size(builder->tools) == 1)
        name =
            json_string_value(json_object_get(json_object_get(json_array_get(builder->tools, 0), "function"), "name"));
    if (!end_reasoning_and_content(builder))
        return false;
    if (!name)
        return prefill_open_ended(builder, example->before_name);
    if (!prefill(builder, example->before_name) ||
        !insertions_write_client(&builder->text, name, strlen(name), builder->err) ||
        !buffer_append(&builder->reply->prefix, name, strlen(name), builder->err))
        return false;
    if (syntax->names_by_id) {
        char number[32];
        text_format(number, sizeof number, ":%zu", count_calls(builder->conversation->messages));
        return prefill(builder, number) && prefill(builder, syntax->after_name);
    }
    /* If nothing ends the name, the model could make another name of it. */
    if (!*after_name && syntax->before_key && has_required_parameter(builder->tools, name))
        after_name = syntax->before_key;
    return prefill_open_ended(builder, after_name);
}

static bool add_marker_tokens(struct builder *builder, const char *pattern)
{
    while (pattern && *(pattern += strspn(pattern, " "))) {
        char marker[64];
        size_t size = strcspn(pattern, " ");
        text_format(marker, sizeof marker, "%.*s", (int)size, pattern);
        int32_t token = tokenizer_find_added(builder->format->tokenizer, marker);
        if (token >= 0 && !buffer_append(&builder->reply->tokens, &token, sizeof token, builder->err))
            return false;
        pattern += size;
    }
    return true;
}

static bool set_up_parser(struct builder *builder)
{
    struct reply_setup *reply = builder->reply;
    reply->syntax = builder->template->syntax;
    const struct reasoning_syntax *markers = reply->syntax.reasoning;
    if (markers && !(add_marker_tokens(builder, markers->open) && add_marker_tokens(builder, markers->close) &&
                     add_marker_tokens(builder, markers->channel_markers)))
        return false;
    if (!builder->tools) {
        reply->syntax.calls = NULL;
        return true;
    }
    const struct call_syntax *calls = reply->syntax.calls;
    const char *patterns[] = {calls->list_open,  calls->open,       calls->before_name, calls->before_id,
                              calls->after_name, calls->before_key, calls->after_key,   calls->after_value,
                              calls->close,      calls->list_close};
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (!add_marker_tokens(builder, patterns[i]))
            return false;
    reply->parameter_types = arguments_list_types(builder->tools, builder->err);
    return reply->parameter_types != NULL;
}

static struct reasoning_tokens find_reasoning_tokens(const struct builder *builder)
{
    const struct chat_template *template = builder->template;
    struct token_ids closing = {(const int32_t *)template->closing_tokens.data,
                                (int)(template->closing_tokens.size / sizeof(int32_t))};
    enum reply_state state = reasoning_state(builder->reply);
    if (state == REPLY_IN_REASONING)
        return (struct reasoning_tokens){-1, closing, true};
    bool may_open = (state == REPLY_BEFORE_REASONING || state == REPLY_IN_HEADER) && builder->reply->prefix.size == 0 &&
                    builder->conversation->reasoning != REASONING_OFF;
    return may_open && template->opening_token >= 0 ? (struct reasoning_tokens){template->opening_token, closing, true}
                                                    : (struct reasoning_tokens){-1, .is_possible = may_open};
}

static bool tokenize(const struct builder *builder, int max_tokens, struct chat_prompt *out)
{
    const struct tokenizer *tokenizer = builder->format->tokenizer;
    out->is_too_long = builder->text.bytes.size > (size_t)MAX(max_tokens, 0) * tokenizer_max_token_size(tokenizer);
    if (out->is_too_long)
        return fail(builder->err, ERROR_USER, "the prompt is too long: its %zu bytes are more than %d tokens",
                    builder->text.bytes.size, max_tokens);
    return tokenizer_encode(tokenizer, &builder->text, &out->tokens, builder->err);
}

bool chat_prompt_make(const struct chat_format *format, const struct conversation *conversation, int max_tokens,
                      struct chat_prompt *out, struct error *err)
{
    json_t *tools = conversation->tool_choice == TOOL_CHOICE_NONE ? NULL : conversation->tools;
    bool forces_call = conversation->tool_choice == TOOL_CHOICE_REQUIRED;
    if (forces_call && !tools)
        return fail(err, ERROR_USER, "tool_choice requires a call, but there are no tools");
    out->reply = memory_new(1, sizeof *out->reply, err);
    enum template_use use = tools && format->templates[TEMPLATE_TOOL_USE].jinja ? TEMPLATE_TOOL_USE : TEMPLATE_DEFAULT;
    struct builder builder = {
        format, &format->templates[use], conversation, tools, .images = &out->images, .reply = out->reply, .err = err};
    bool ok = out->reply && reasoning_choose(&builder.template->reasoning, conversation, &builder.settings, err) &&
              render(&builder) && set_up_parser(&builder) && find_start(&builder) &&
              (!forces_call || force_call(&builder)) && tokenize(&builder, max_tokens, out) &&
              images_check_placeholders(format, out, err);
    out->reasoning = ok && !forces_call ? find_reasoning_tokens(&builder) : (struct reasoning_tokens){-1};
    marked_text_free(&builder.text);
    return ok;
}

void chat_prompt_free(struct chat_prompt *prompt)
{
    if (prompt->reply) {
        json_decref(prompt->reply->parameter_types);
        buffer_free(&prompt->reply->tokens);
        buffer_free(&prompt->reply->prefix);
        free(prompt->reply);
    }
    buffer_free(&prompt->tokens);
    buffer_free(&prompt->images);
    *prompt = (struct chat_prompt){0};
}
