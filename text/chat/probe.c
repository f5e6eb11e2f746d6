#include "text/chat/probe.h"

#include "base/json.h"
#include "base/text.h"
#include "text/chat/content.h"

#include <string.h>

/* A token that ends a turn is shorter than this. */
#define TURN_END_SIZE 128

bool probe_check(struct probe *probe, bool ok)
{
    probe->failed |= !ok;
    return ok;
}

const char *probe_after(const char *text, const char *part)
{
    const char *found = strstr(text, part);
    return found ? found + strlen(part) : "";
}

int probe_newlines_before(const char *text, const char *end)
{
    int count = 0;
    while (end - count > text && end[-count - 1] == '\n')
        count++;
    return count;
}

static const char *call_name(int index)
{
    return index == 0 ? EXAMPLE_FUNCTION : SECOND_FUNCTION;
}

static const char *call_id(const struct template_traits *traits, int index)
{
    static const char *const ids[][2] = {
        [IDS_ANY] = {"call_0123456789abcdef", "call_fedcba9876543210"},
        [IDS_NINE_CHARACTERS] = {"a1b2c3d4e", "f5g6h7i8j"},
        [IDS_WITH_NAMES] = {FUNCTION_NAMESPACE EXAMPLE_FUNCTION ":0", FUNCTION_NAMESPACE SECOND_FUNCTION ":1"},
    };
    return ids[traits->ids][index];
}

static bool add_call(const struct template_traits *traits, json_t *message, int index)
{
    if (!json_object_get(message, "tool_calls") && json_object_set_new(message, "tool_calls", json_array()) != 0)
        return false;
    json_t *arguments = traits->calls == CALLS_WITH_STRINGS ? json_string(EXAMPLE_ARGUMENTS)
                                                            : json_pack("{ss}", EXAMPLE_KEY, EXAMPLE_VALUE);
    return json_array_append_new(json_object_get(message, "tool_calls"),
                                 json_pack("{ss ss s{ss so}}", "id", call_id(traits, index), "type", "function",
                                           "function", "name", call_name(index), "arguments", arguments)) == 0;
}

static json_t *make_message(const struct template_traits *traits, char letter, const char *text)
{
    static const char letters[] = "sSuUdxX";
    static const char *const roles[] = {"system", "system", "user", "user", "developer", "toll", "envelopes"};
    if (letter != 't' && letter != 'T')
        return json_pack("{ss ss}", "role", roles[strchr(letters, letter) - letters], "content", text);
    return json_pack("{ss ss ss ss}", "role", "tool", "content", text, "name", call_name(letter == 'T'), "tool_call_id",
                     call_id(traits, letter == 'T'));
}

static json_t *make_messages(const struct template_traits *traits, const char *letters)
{
    json_t *messages = json_array(), *assistant = NULL;
    bool ok = messages != NULL;
    for (; ok && *letters; letters++) {
        char text[16];
        text_format(text, sizeof text, PROBE_TEXT("%c"), *letters);
        if (!strchr("raA12", *letters)) {
            assistant = NULL;
            ok = *letters == '.' || json_array_append_new(messages, make_message(traits, *letters, text)) == 0;
            continue;
        }
        if (!assistant) {
            assistant = json_pack("{ss ss}", "role", "assistant", "content", "");
            ok = json_array_append_new(messages, assistant) == 0;
        }
        const char *key = *letters == 'r' ? traits->reasoning_key : "content";
        ok = ok && (strchr("12", *letters) ? add_call(traits, assistant, *letters - '1')
                                           : json_object_set_new(assistant, key, json_string(text)) == 0);
    }
    if (ok)
        return messages;
    json_decref(messages);
    return NULL;
}

static bool add_image(json_t *message, struct error *err)
{
    struct content_builder content = {0};
    bool ok = content_builder_add_image(&content, "", (struct content_image){"an example"}, err) &&
              content_builder_add(&content, "", json_object_get(message, "content"), err) &&
              chat_check_memory(json_object_set_new(message, "content", content_builder_take(&content)) == 0, err);
    content_builder_free(&content);
    return ok;
}

const char *probe_render(struct probe *probe, const char *letters, struct probe_options options)
{
    if (probe->failed)
        return "";
    struct marked_text text = {0};
    const char *result = NULL;
    json_t *client = json_pack("{so}", "messages", make_messages(&probe->template->traits, letters));
    if (chat_check_memory(client && (!options.tools || json_object_set(client, "tools", options.tools) == 0),
                          &probe->refusal) &&
        (!options.image_in ||
         add_image(json_array_get(json_object_get(client, "messages"), (size_t)options.image_in - 1),
                   &probe->refusal)) &&
        chat_template_render(probe->template, client, options.settings, !options.is_finished, &text, &probe->refusal) &&
        buffer_terminate(&text.bytes, &probe->refusal))
        result = arena_copy_text(&probe->texts, (char *)text.bytes.data, &probe->refusal);
    if (!result && probe->refusal.kind != ERROR_USER) {
        *probe->err = probe->refusal;
        probe->failed = true;
    }
    json_decref(client);
    marked_text_free(&text);
    return result ? result : "";
}

bool probe_shows_all(struct probe *probe, const char *letters)
{
    const char *rendered = probe_render(probe, letters, (struct probe_options){0});
    for (; *letters; letters++) {
        char text[16];
        text_format(text, sizeof text, PROBE_TEXT("%c"), *letters);
        if (!strchr(".12", *letters) && !strstr(rendered, text))
            return false;
    }
    return true;
}

bool probe_knows_role(struct probe *probe, const char *letters, const char *unknown_letters)
{
    return probe_shows_all(probe, letters) &&
           strlen(probe_render(probe, letters, (struct probe_options){0})) !=
               strlen(probe_render(probe, unknown_letters, (struct probe_options){0}));
}

static void add_end_token(struct probe *probe, int32_t token)
{
    struct token_ids known = chat_format_end_tokens(probe->format);
    for (int i = 0; i < known.count; i++)
        if (known.ids[i] == token)
            return;
    if (token >= 0)
        probe_check(probe, buffer_append(&probe->format->end_tokens, &token, sizeof token, probe->err));
}

bool probe_add_end_token(struct probe *probe, const char *text)
{
    char start[TURN_END_SIZE];
    text_copy(start, sizeof start, text + strspn(text, " \n"));
    for (size_t size = strlen(start); size > 0; start[--size] = '\0') {
        int32_t token = tokenizer_find_added(probe->format->tokenizer, start);
        if (token >= 0) {
            add_end_token(probe, token);
            return true;
        }
    }
    return false;
}

static void find_end_tokens(struct probe *probe)
{
    const struct tokenizer *tokenizer = probe->format->tokenizer;
    const char *last = probe_render(probe, "ua", (struct probe_options){.is_finished = true});
    /* In some formats a turn has no end of its own, and the model stops by starting the user's. */
    if (!probe_add_end_token(probe, probe_after(last, PROBE_TEXT("a"))))
        probe_add_end_token(probe, probe_after(probe_render(probe, "uaU", (struct probe_options){0}), PROBE_TEXT("a")));
    const char *further[] = {probe->template->syntax.calls->end_token,
                             json_string_value(json_object_get(probe->template->special_tokens, "eos_token"))};
    for (size_t i = 0; i < COUNT_OF(further); i++)
        if (further[i])
            add_end_token(probe, tokenizer_find_added(tokenizer, further[i]));
}

static void find_roles(struct probe *probe)
{
    struct template_traits *traits = &probe->template->traits;
    traits->system = !probe_shows_all(probe, "su") || !probe_shows_all(probe, "suaU") ? SYSTEM_NEVER
                     : !probe_shows_all(probe, "sua")                                 ? SYSTEM_IF_USER_IS_LAST
                     : !probe_shows_all(probe, "s")                                   ? SYSTEM_IF_ANY_USER
                                                                                      : SYSTEM_ALWAYS;
    traits->shows_later_system = probe_shows_all(probe, "suaSU") && probe_shows_all(probe, "sSu");
    traits->knows_developer = probe_knows_role(probe, "du", "Xu");
    traits->needs_alternation = !probe_shows_all(probe, "uU") || !probe_shows_all(probe, "ua.AU");
}

bool probe_template(struct chat_format *format, struct chat_template *template, struct error *err)
{
    struct probe probe = {format, template, .err = err};
    error_set(&probe.refusal, ERROR_USER, "it leaves out a message whose content is a string");
    if (!probe_shows_all(&probe, "uaU") && !probe.failed) {
        *err = probe.refusal;
        probe_check(&probe, fail_within(err, "a plain conversation cannot be rendered"));
    }
    find_roles(&probe);
    probe_tools(&probe);
    probe_reasoning(&probe);
    probe_images(&probe);
    find_end_tokens(&probe);
    arena_free(&probe.texts);
    return !probe.failed;
}
