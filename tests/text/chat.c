/* Makes prompts and parses replies for the tests. Each line of the input is a request in JSON, and gets a line of JSON.
 *
 *   folder                   the model's; it is loaded again whenever it changes
 *   messages, tools, effort  as in struct conversation, and so are continues_last and required_tool
 *   tool_choice              "auto", "none" or "required"
 *   reasoning                "default", "off", "on" or "if_capable"
 *   kwargs, max_tokens       optional
 *   reply                    optional: a text to parse. It is cut in two at every character, and into parts of each
 *                            small size. The program aborts unless the pieces are always the same.
 *   part_size                cut the reply only into parts of this many bytes
 *   merges_reasoning         the reasoning is not separated
 *
 * The answer has `error` and `kind`, or the prompt's `tokens` and what goes with them. For a reply it also has
 * `pieces`, in which neighbours of one kind are joined, and `early`, the number of bytes that came before the reply had
 * ended. */
#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "text/chat/reply_parser.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IMAGE_TOKEN "<|image_pad|>"
#define LARGEST_PART 8
#define TOKENS_ASKED_ABOUT 1000

struct model {
    char folder[PATH_MAX];
    struct tokenizer *tokenizer;
    struct chat_format *format;
};

struct pieces {
    json_t *list;
    struct buffer text; /* of the piece that is not in the list yet */
    enum reply_piece_kind kind;
    size_t size, early_size;
};

static void require(bool ok, const char *problem)
{
    if (!ok) {
        fprintf(stderr, "%s\n", problem);
        abort();
    }
}

static void flush(struct pieces *pieces)
{
    if (pieces->text.size > 0)
        json_list_add(&pieces->list, json_pack("[s s%]", pieces->kind == REPLY_REASONING ? "reasoning" : "content",
                                               pieces->text.data, pieces->text.size));
    pieces->text.size = 0;
}

static bool collect(void *context, const struct reply_piece *piece, struct error *err)
{
    struct pieces *pieces = context;
    json_t *text = json_stringn(piece->text, piece->size);
    require(text && piece->size > 0, "a piece is empty, or not whole characters");
    if (piece->kind != pieces->kind)
        flush(pieces);
    pieces->kind = piece->kind;
    pieces->size += piece->size;
    if (piece->kind == REPLY_TOOL_CALL)
        json_list_add(&pieces->list, json_pack("[s s O]", "call", piece->tool_name, text));
    json_decref(text);
    return piece->kind == REPLY_TOOL_CALL || buffer_append(&pieces->text, piece->text, piece->size, err);
}

/* The first part has `first_size` bytes and the others `part_size`, each rounded up to whole characters. */
static struct pieces parse(const struct chat_prompt *prompt, const json_t *request, size_t first_size, size_t part_size)
{
    const char *text = json_string_value(json_object_get(request, "reply"));
    size_t size = json_string_length(json_object_get(request, "reply"));
    struct pieces pieces = {json_array()};
    struct error err;
    bool separates = !json_is_true(json_object_get(request, "merges_reasoning"));
    struct reply_parser *parser = reply_parser_create(prompt, separates, collect, &pieces, &err);
    require(parser, err.message);
    for (size_t start = 0, end; start < size; start = end) {
        end = MIN(size, start + (start == 0 ? first_size : part_size));
        while ((text[end] & 0xc0) == 0x80)
            end++;
        require(reply_parser_add(parser, text + start, end - start, &err), err.message);
    }
    pieces.early_size = pieces.size;
    require(reply_parser_finish(parser, &err), err.message);
    reply_parser_destroy(parser);
    flush(&pieces);
    buffer_free(&pieces.text);
    return pieces;
}

static void add_pieces(const struct chat_prompt *prompt, const json_t *request, json_t *answer)
{
    size_t size = json_string_length(json_object_get(request, "reply"));
    size_t part_size = (size_t)json_integer_value(json_object_get(request, "part_size"));
    struct pieces pieces = parse(prompt, request, MAX(part_size, 1), MAX(part_size, 1));
    for (size_t cut = 1; part_size == 0 && cut <= size + LARGEST_PART; cut++) {
        struct pieces other =
            cut <= size ? parse(prompt, request, cut, size) : parse(prompt, request, cut - size, cut - size);
        require(json_equal(pieces.list, other.list), "the pieces depend on how the reply is cut");
        json_decref(other.list);
    }
    json_object_set_new(answer, "pieces", pieces.list);
    json_object_set_new(answer, "early", json_integer((json_int_t)pieces.early_size));
}

static json_t *list_tokens(struct token_ids tokens)
{
    json_t *list = json_array();
    for (int i = 0; i < tokens.count; i++)
        json_list_add(&list, json_integer(tokens.ids[i]));
    return list;
}

static json_t *list_needed_tokens(const struct chat_prompt *prompt)
{
    struct error err;
    json_t *list = json_array();
    struct reply_parser *parser = reply_parser_create(prompt, true, collect, NULL, &err);
    require(parser, err.message);
    for (int32_t token = 0; token < TOKENS_ASKED_ABOUT; token++)
        if (reply_parser_needs_token(parser, token))
            json_list_add(&list, json_integer(token));
    reply_parser_destroy(parser);
    return list;
}

/* Returns the index of the member's value among the names, or 0 if it is absent. */
static int choice(const json_t *request, const char *key, const char *const *names, int count)
{
    while (--count > 0 && !text_equal(json_string_value(json_object_get(request, key)), names[count]))
        continue;
    return count;
}

static json_t *make_answer(const struct chat_format *format, const json_t *request, struct error *err)
{
    static const char *const tool_choices[] = {"auto", "none", "required"};
    static const char *const reasoning_choices[] = {"default", "off", "on", "if_capable"};
    struct conversation conversation = {
        json_member(request, "messages"),
        json_member(request, "tools"),
        choice(request, "tool_choice", tool_choices, COUNT_OF(tool_choices)),
        json_string_value(json_member(request, "required_tool")),
        choice(request, "reasoning", reasoning_choices, COUNT_OF(reasoning_choices)),
        json_string_value(json_member(request, "effort")),
        json_member(request, "kwargs"),
        json_is_true(json_member(request, "continues_last")),
    };
    const json_t *max_tokens = json_member(request, "max_tokens");
    json_t *original = json_deep_copy(request), *answer = NULL;
    struct chat_prompt prompt = {0};
    if (chat_prompt_make(format, &conversation, max_tokens ? (int)json_integer_value(max_tokens) : INT_MAX, &prompt,
                         err)) {
        struct token_ids tokens = {(int32_t *)prompt.tokens.data, (int)(prompt.tokens.size / sizeof(int32_t))};
        struct token_ids images = {(int *)prompt.images.data, (int)(prompt.images.size / sizeof(int))};
        answer =
            json_pack("{so so so so si so}", "tokens", list_tokens(tokens), "images", list_tokens(images), "end_tokens",
                      list_tokens(chat_format_end_tokens(format)), "needed_tokens", list_needed_tokens(&prompt),
                      "opening", prompt.reasoning.opening, "closing", list_tokens(prompt.reasoning.closing));
        if (json_member(request, "reply"))
            add_pieces(&prompt, request, answer);
    }
    require(json_equal(original, request), "the conversation was changed");
    json_decref(original);
    chat_prompt_free(&prompt);
    return answer;
}

static void unload(struct model *model)
{
    chat_format_destroy(model->format);
    tokenizer_destroy(model->tokenizer);
    *model = (struct model){0};
}

static bool load(struct model *model, const char *folder, struct error *err)
{
    if (model->format && text_equal(model->folder, folder))
        return true;
    unload(model);
    text_copy(model->folder, sizeof model->folder, folder);
    model->tokenizer = tokenizer_load(folder, err);
    model->format = model->tokenizer ? chat_format_load(folder, model->tokenizer,
                                                        tokenizer_find_added(model->tokenizer, IMAGE_TOKEN), err)
                                     : NULL;
    return model->format != NULL;
}

int main(void)
{
    struct model model = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        struct error err;
        json_error_t problem;
        json_t *request = json_loads(line, JSON_ALLOW_NUL, &problem);
        require(request, problem.text);
        json_t *answer = load(&model, json_string_value(json_object_get(request, "folder")), &err)
                             ? make_answer(model.format, request, &err)
                             : NULL;
        if (!answer)
            answer = json_pack("{ss si}", "error", err.message, "kind", err.kind);
        char *text = json_dumps(answer, JSON_COMPACT);
        require(text && puts(text) >= 0 && fflush(stdout) == 0, "cannot write the answer");
        free(text);
        json_decref(answer);
        json_decref(request);
    }
    free(line);
    unload(&model);
    return 0;
}
