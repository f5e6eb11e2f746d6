/* tinkerd chat: a conversation with a checkpoint or a base model, in the terminal. */
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/chat/attachment.h"
#include "launcher/chat/display.h"
#include "launcher/chat/input.h"
#include "launcher/chat/streamed_reply.h"
#include "launcher/subcommands.h"

#include <math.h>

#define IMAGE_COMMAND "/image"
#define SPACES " \t\r\n"

struct chat {
    const struct chat_settings *settings;
    struct client client;
    struct input input;
    json_t *request;  /* the same for every reply, except for its messages */
    json_t *messages; /* the conversation so far, which belongs to `request` */
    json_t *images;   /* the parts that wait for the next message, or NULL */
    bool quit;
};

/* An option on the command line wins over the environment, and that wins over the default state directory. */
static bool find_server(const struct options *options, struct client *client, struct error *err)
{
    if (options->has_state_directory)
        return client_from_state_directory(options->state_directory, client, err);
    if (client_environment_has_server())
        return client_from_environment(client, err);
    if (file_exists(options->state_directory))
        return client_from_state_directory(options->state_directory, client, err);
    return fail(err, ERROR_USER, "no server is named: set TINKER_BASE_URL and TINKER_API_KEY, or give --state-dir");
}

/* Takes over the reference to `value`, which is NULL if memory ran out. */
static bool set_member(json_t *object, const char *key, json_t *value, struct error *err)
{
    return json_object_set_new(object, key, value) == 0 || fail(err, ERROR_SERVER, "out of memory");
}

static json_t *string_of(const struct buffer *text)
{
    return json_stringn(text->size ? (char *)text->data : "", text->size);
}

static bool attach(struct chat *chat, const char *path, struct error *err)
{
    json_t *part = attachment_read(path, err);
    if (!part)
        return false;
    chat->images = chat->images ? chat->images : json_array();
    return json_array_append_new(chat->images, part) == 0 || fail(err, ERROR_SERVER, "out of memory");
}

/* Returns the content of the user's message: the images that wait, and then the text. It is NULL if memory runs out. */
static json_t *take_content(struct chat *chat, const struct buffer *text)
{
    json_t *parts = chat->images;
    chat->images = NULL;
    if (!parts)
        return string_of(text);
    json_list_add(&parts, json_pack("{ss so}", "type", "text", "text", string_of(text)));
    return parts;
}

/* Takes over the reference to `content`, which is NULL if memory ran out. `reasoning` may be NULL. */
static bool add_message(struct chat *chat, const char *role, json_t *content, const struct buffer *reasoning,
                        struct error *err)
{
    json_t *message = json_pack("{ss so}", "role", role, "content", content);
    if (json_array_append_new(chat->messages, message) != 0)
        return fail(err, ERROR_SERVER, "out of memory");
    return !reasoning || reasoning->size == 0 || set_member(message, "reasoning_content", string_of(reasoning), err);
}

/* Forgets all but the first `count` messages. */
static void keep_messages(struct chat *chat, size_t count)
{
    while (json_array_size(chat->messages) > count)
        json_array_remove(chat->messages, json_array_size(chat->messages) - 1);
}

/* Settings that were not given are left to the server. */
static bool make_request(struct chat *chat, const char *model, struct error *err)
{
    const struct chat_settings *settings = chat->settings;
    json_error_t problem;
    json_t *request = chat->request = settings->system
                                          ? json_pack_ex(&problem, 0, "{ss s[{ss ss}]}", "model", model, "messages",
                                                         "role", "system", "content", settings->system)
                                          : json_pack_ex(&problem, 0, "{ss s[]}", "model", model, "messages");
    if (!request)
        return json_error_code(&problem) == json_error_invalid_utf8
                   ? fail(err, ERROR_USER, "CHECKPOINT must be UTF-8 text")
                   : fail(err, ERROR_SERVER, "out of memory");
    chat->messages = json_object_get(request, "messages");
    return set_member(request, "stream", json_true(), err) &&
           (isnan(settings->temperature) ||
            set_member(request, "temperature", json_real(settings->temperature), err)) &&
           (settings->max_tokens == 0 || set_member(request, "max_tokens", json_integer(settings->max_tokens), err)) &&
           (settings->seed < 0 || set_member(request, "seed", json_integer(settings->seed), err)) &&
           (!settings->effort || set_member(request, "reasoning_effort", json_string(settings->effort), err));
}

/* Chooses the model, and says which it is. It asks the server even if `model` is given, so that the user learns of a
 * wrong address or key before typing a message. */
static bool begin(struct chat *chat, const char *model, struct error *err)
{
    json_t *list = client_call(&chat->client, "v1/models", NULL, err);
    if (!list)
        return false;
    const char *first = json_string_value(json_object_get(json_array_get(json_object_get(list, "data"), 0), "id"));
    bool ok = model || first ? make_request(chat, model ? model : first, err)
                             : fail(err, ERROR_SERVER, "%s lists no model", chat->client.server.url);
    if (ok && !model)
        display_note("Chatting with the base model %s at %s.", first, chat->client.server.url);
    json_decref(list);
    return ok;
}

/* Sends the message, and adds it and its reply to the conversation. After a failure, or a Ctrl-C before any of the
 * answer, the conversation is as it was, and the message's images are forgotten with it. */
static bool exchange(struct chat *chat, const struct buffer *message, struct error *err)
{
    size_t count = json_array_size(chat->messages);
    struct streamed_reply reply = {0};
    bool ok = add_message(chat, "user", take_content(chat, message), NULL, err) &&
              streamed_reply_receive(&chat->client, chat->request, &reply, err);
    bool given_up = reply.end == ENDING_INTERRUPTED && reply.answer.size == 0;
    ok = ok && (given_up || add_message(chat, "assistant", string_of(&reply.answer), &reply.reasoning, err));
    if (!ok || given_up)
        keep_messages(chat, count);
    if (ok && reply.end == ENDING_INTERRUPTED)
        display_note("[stopped%s]", given_up ? ", and the message is forgotten" : "");
    else if (ok && reply.end == ENDING_CUT)
        display_note("[the reply was cut at its limit of tokens: see --max-tokens]");
    streamed_reply_free(&reply);
    return ok;
}

static void command_new(struct chat *chat)
{
    keep_messages(chat, chat->settings->system != NULL);
    json_decref(chat->images);
    chat->images = NULL;
    if (chat->input.editor)
        display_note("[a new conversation]");
}

static void command_quit(struct chat *chat)
{
    chat->quit = true;
}

static void command_help(struct chat *chat)
{
    (void)chat;
    display_note("/new starts again, and /quit or Ctrl-D leaves. Ctrl-C stops a reply. Alt-Enter begins a new line.");
    display_note(IMAGE_COMMAND " FILE adds an image to your next message, for a model that takes images.");
}

/* `line` is the rest of the command. */
static bool command_image(struct chat *chat, const char *line, struct error *err)
{
    char path[PATH_MAX];
    line += strspn(line, SPACES);
    size_t size = strlen(line);
    while (size > 0 && strchr(SPACES, line[size - 1]))
        size--;
    if (size >= 2 && strchr("'\"", line[0]) &&
        line[size - 1] == line[0]) { /* as when a file is dropped on a terminal */
        line++;
        size -= 2;
    }
    if (size == 0)
        return fail(err, ERROR_USER, IMAGE_COMMAND " needs the name of a PNG or JPEG file");
    if (!file_path(path, err, "%.*s", (int)size, line) || !attach(chat, path, err))
        return false;
    if (chat->input.editor)
        display_note("[the image goes with your next message]");
    return true;
}

/* These take no argument. */
static const struct chat_command {
    const char *name;
    void (*run)(struct chat *chat);
} commands[] = {{"/new", command_new}, {"/quit", command_quit}, {"/help", command_help}};

/* Only a line that is nothing but a command counts as one, so a message may begin with a slash. */
static bool handle_message(struct chat *chat, const struct buffer *message, struct error *err)
{
    const char *word = (const char *)message->data + strspn((const char *)message->data, SPACES);
    size_t length = strcspn(word, SPACES);
    if (length == 0)
        return true;
    if (!chat->input.whole && length == strlen(IMAGE_COMMAND) && text_starts_with(word, IMAGE_COMMAND) &&
        !strchr(word, '\n'))
        return command_image(chat, word + length, err);
    bool may_be_command = !chat->input.whole && !word[length + strspn(word + length, SPACES)];
    for (const struct chat_command *command = commands; may_be_command && command < commands + COUNT_OF(commands);
         command++)
        if (length == strlen(command->name) && text_starts_with(word, command->name)) {
            command->run(chat);
            return true;
        }
    return exchange(chat, message, err);
}

/* A person at a terminal can go on after an error. Piped input ends at the first, since its later messages count on the
 * earlier ones. */
static bool converse(struct chat *chat, struct error *err)
{
    struct buffer message = {0};
    bool ok = true;
    if (chat->input.editor)
        command_help(chat);
    while (ok && !chat->quit && !chat->input.ended) {
        bool was_read = input_read(&chat->input, &message, err);
        ok = was_read && handle_message(chat, &message, err);
        if (!ok && chat->input.editor && !ferror(stdout) && (was_read || err->kind == ERROR_USER)) {
            display_note("error: %s", err->message);
            ok = true;
        }
    }
    buffer_free(&message);
    return ok && (!chat->images || chat->input.editor || fail(err, ERROR_USER, "no message came after the image"));
}

bool subcommand_chat(const struct options *options, struct error *err)
{
    struct chat chat = {&options->chat};
    setvbuf(stderr, NULL, _IOFBF, BUFSIZ); /* reasoning is written character by character */
    bool ok = find_server(options, &chat.client, err) && begin(&chat, options->operands[0], err) &&
              input_open(&chat.input, options->chat.one_message, err);
    for (int i = 0; ok && i < options->chat.images.count; i++)
        ok = attach(&chat, options->chat.images.paths[i], err);
    ok = ok && converse(&chat, err);
    fflush(stderr);
    input_close(&chat.input);
    json_decref(chat.request);
    json_decref(chat.images);
    return ok;
}
