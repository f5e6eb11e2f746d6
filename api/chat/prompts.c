#include "api/chat/prompts.h"

#include "api/chat/models.h"
#include "api/chat/prompt_images.h"
#include "api/codec/sampling.h"
#include "base/secret.h"
#include "base/text.h"
#include "text/output_text.h"

#include <limits.h>
#include <string.h>

#define PATH_SCHEME "tinker://"
#define MAX_MEMORY (48 * MIB) /* leaves room for the rest of a reply within a key's QUOTA_KEPT */

bool prompts_find_weights(struct http_request *http, const char *model, struct named_weights *out, struct error *err)
{
    const char *separator = text_starts_with(model, PATH_SCHEME) ? NULL : strstr(model, ";" PATH_SCHEME);
    const char *path = separator ? separator + 1 : text_starts_with(model, PATH_SCHEME) ? model : NULL;
    char base[MODEL_NAME_SIZE + 1]; /* a name that is cut short here is still too long to be a model's */
    text_format(base, sizeof base, "%.*s", (int)(separator ? (size_t)(separator - model) : strlen(model)), model);
    if (engine_find_weights(http->engine, http->tenant, path == model ? NULL : base, path, out, err))
        return true;
    if (!path)
        err->kind = ERROR_NOT_FOUND;
    if (err->kind == ERROR_NOT_FOUND)
        http->error_code = "model_not_found";
    return fail_within(err, "model");
}

struct builder {
    struct http_request *http;
    const struct chat_request *request;
    struct prompts *out;
    int group, context_length, vocab_size;
};

/* Clients that shorten a conversation by themselves look for the code, or for one of the two phrases. */
static bool fail_too_long(const struct builder *builder, const char *amount, size_t count, const char *unit,
                          struct error *err)
{
    builder->http->error_code = "context_length_exceeded";
    return fail(err, ERROR_USER,
                "the prompt is too long: it has %s%zu %s, and the model's maximum context length is %d tokens", amount,
                count, unit, builder->context_length);
}

/* A request that could never fit in its key's quota must not get a 429, which asks the client to send it again. */
static bool count_memory(struct prompts *prompts, size_t size, struct error *err)
{
    prompts->memory += size;
    return prompts->memory <= MAX_MEMORY ||
           fail(err, ERROR_USER,
                "the reply would keep more than %s of the request: echo fewer prompts at once, give fewer tools, or "
                "continue a message with a smaller n",
                text_size(MAX_MEMORY).text);
}

/* Copies bytes that the reply needs. */
static void *keep(struct prompts *prompts, const void *bytes, size_t size, struct error *err)
{
    return count_memory(prompts, size, err) ? arena_copy(&prompts->arena, bytes, size, 1, err) : NULL;
}

static bool set_tokens(const struct builder *builder, const struct buffer *tokens, struct sampling_params *sample,
                       struct error *err)
{
    size_t count = tokens->size / sizeof(int32_t);
    if (count > (size_t)builder->context_length)
        return fail_too_long(builder, "", count, "tokens", err);
    sample->prompt_length = (int)count;
    sample->prompt = arena_copy(&builder->http->body_arena, tokens->data, count, sizeof(int32_t), err);
    return sample->prompt != NULL;
}

/* A text that spells out the start tokens does not get them twice. */
static bool tokenize(const struct builder *builder, const json_t *text, struct prompt *prompt,
                     struct sampling_params *sample, struct error *err)
{
    const struct tokenizer *tokenizer = builder->out->tokenizer;
    size_t size = json_string_length(text);
    if (size / MAX(tokenizer_max_token_size(tokenizer), 1) > (size_t)builder->context_length)
        return fail_too_long(builder, "", size, "bytes", err);
    struct token_ids start =
        builder->request->adds_start_tokens ? tokenizer_start_tokens(tokenizer) : (struct token_ids){0};
    size_t start_size = (size_t)start.count * sizeof *start.ids;
    struct buffer tokens = {0};
    bool ok =
        buffer_append(&tokens, start.ids, start_size, err) &&
        tokenizer_encode(tokenizer, &(struct marked_text){{(uint8_t *)json_string_value(text), size}}, &tokens, err);
    bool is_spelled_out =
        ok && tokens.size >= 2 * start_size && memcmp(tokens.data, tokens.data + start_size, start_size) == 0;
    size_t skipped = is_spelled_out ? start_size : 0;
    prompt->start_count = is_spelled_out ? 0 : start.count;
    ok = ok && set_tokens(builder, &(struct buffer){tokens.data + skipped, tokens.size - skipped}, sample, err);
    buffer_free(&tokens);
    if (!ok || !builder->out->options.echoes)
        return ok;
    prompt->text_size = size;
    return (prompt->text = keep(builder->out, json_string_value(text), size, err)) != NULL;
}

static bool read_token_ids(const struct builder *builder, const json_t *list, struct prompt *prompt,
                           struct sampling_params *sample, struct error *err)
{
    struct prompts *out = builder->out;
    if (json_array_size(list) > (size_t)builder->context_length)
        return fail_too_long(builder, "", json_array_size(list), "tokens", err);
    if (!sampling_parse_tokens(list, &builder->http->body_arena, &sample->prompt, &sample->prompt_length, err))
        return fail_within(err, "prompt");
    if (!out->options.echoes)
        return true;
    struct output_text decoder = {.strips_space = tokenizer_strips_first_space(out->tokenizer)};
    struct buffer text = {0};
    bool ok = true;
    for (int i = 0; ok && i < sample->prompt_length; i++)
        ok = output_text_add(&decoder, tokenizer_token_text(out->tokenizer, sample->prompt[i]), false, &text, err);
    ok = ok && output_text_finish(&decoder, &text, err) && (prompt->text = keep(out, text.data, text.size, err));
    prompt->text_size = text.size;
    output_text_free(&decoder);
    buffer_free(&text);
    return ok;
}

/* A token that was added to the tokenizer alone is left out, since the model cannot draw it. */
static bool add_end_tokens(const struct builder *builder, struct token_ids ends, struct sampling_params *sample,
                           struct error *err)
{
    int count = sample->stop_token_count;
    int32_t *tokens = arena_new(&builder->http->body_arena, (size_t)count + (size_t)ends.count, sizeof *tokens, err);
    if (!tokens)
        return false;
    for (int i = 0; i < count; i++)
        tokens[i] = sample->stop_tokens[i];
    for (int i = 0; i < ends.count; i++)
        if (ends.ids[i] < builder->vocab_size)
            tokens[count++] = ends.ids[i];
    sample->stop_tokens = tokens;
    sample->stop_token_count = count;
    return true;
}

/* A reply's parsers share what they know of the tools, but each has a copy of the message that it continues. */
static size_t parsers_memory(const struct conversation *conversation, int choice_count)
{
    const json_t *last = json_array_get(conversation->messages, json_array_size(conversation->messages) - 1);
    size_t continued = conversation->continues_last ? json_string_length(json_object_get(last, "content")) : 0;
    return (conversation->tools ? json_dumpb(conversation->tools, NULL, 0, JSON_COMPACT) : 0) +
           (size_t)choice_count * continued;
}

/* A reply that has no reasoning keeps to any budget. */
static bool set_reasoning_budget(const struct reasoning_tokens *reasoning, struct reasoning_budget *budget,
                                 struct error *err)
{
    if (budget->tokens > 0 && reasoning->is_possible && reasoning->closing.count == 0)
        return fail(err, ERROR_USER,
                    "thinking: budget_tokens is not supported for this model, because the markers of its reasoning are "
                    "not single tokens");
    *budget = (struct reasoning_budget){reasoning->closing.count > 0 ? budget->tokens : 0, reasoning->opening,
                                        reasoning->closing.ids, reasoning->closing.count};
    return true;
}

static bool set_input(const struct builder *builder, const struct prompt_images *images, const struct chat_prompt *chat,
                      struct sampling_params *sample, struct error *err)
{
    size_t length = prompt_images_length(images, chat);
    char unit[64] = "tokens";
    if (images->count > 0)
        text_append(unit, sizeof unit, ", %zu of them in images", images->count + images->added_tokens);
    if (length > (size_t)builder->context_length)
        return fail_too_long(builder, "", length, unit, err);
    struct model_input input;
    if (!prompt_images_join(images, chat, &input, err))
        return false;
    sample->prompt = input.tokens;
    sample->prompt_length = input.length;
    sample->images = input.images;
    return true;
}

/* The images come first, so that a model which takes none says so before its template can fail. */
static const struct chat_format *read_images_and_find_format(struct http_request *http,
                                                             const struct chat_request *request, int group,
                                                             struct prompt_images *images, struct error *err)
{
    return prompt_images_read(request, &engine_model(http->engine, group)->config, &http->body_arena, images, err)
               ? chat_models_format(http->service->chat_models, group, err)
               : NULL;
}

static bool render(const struct builder *builder, struct sampling_params *sample, struct error *err)
{
    const struct conversation *conversation = &builder->request->conversation;
    struct chat_prompt *chat = &builder->out->chat;
    struct prompt_images images;
    const struct chat_format *format =
        read_images_and_find_format(builder->http, builder->request, builder->group, &images, err);
    if (!format)
        return false;
    if (!chat_prompt_make(format, conversation, builder->context_length, chat, err))
        return chat->is_too_long ? fail_too_long(builder, "more than ", (size_t)builder->context_length, "tokens", err)
                                 : false;
    bool ok = set_input(builder, &images, chat, sample, err);
    buffer_free(&chat->tokens);
    buffer_free(&chat->images);
    builder->out->strips_space = tokenizer_strips_first_space(builder->out->tokenizer) && !conversation->continues_last;
    return ok && count_memory(builder->out, parsers_memory(conversation, sample->completion_count), err) &&
           set_reasoning_budget(&chat->reasoning, &sample->reasoning_budget, err) &&
           (!sample->stops_at_end_token || add_end_tokens(builder, chat_format_end_tokens(format), sample, err));
}

/* max_tokens is an upper limit in these APIs, so a reply may end sooner where the context does. If the request gives
 * none, the reply may also end at the sampler's limits. */
static void limit_length(const struct builder *builder, struct prompt *prompt, struct sampling_params *sample)
{
    int room = MAX(builder->context_length - sample->prompt_length, 1), asked = sample->max_tokens;
    if (asked == SAMPLING_TO_CONTEXT_END)
        asked = MAX((sample->completion_top ? SAMPLING_MAX_CELLS / sample->completion_top : SAMPLING_MAX_TOTAL_TOKENS) /
                        sample->completion_count,
                    1);
    prompt->length = sample->prompt_length;
    prompt->max_tokens = MIN(asked, room);
    prompt->context_is_limit = asked > room;
    sample->max_tokens = MAX(prompt->max_tokens, 1);
}

static bool make_prompt(const struct builder *builder, int index, struct sampling_params *sample, struct error *err)
{
    const struct chat_request *request = builder->request;
    const json_t *given = json_array_get(request->prompts, (size_t)index);
    struct prompt *prompt = &builder->out->list[index];
    *sample = request->sampling;
    sample->seed = request->has_seed ? sample->seed : secret_number();
    if (!(!given                  ? render(builder, sample, err)
          : json_is_string(given) ? tokenize(builder, given, prompt, sample, err)
          : json_is_array(given)
              ? read_token_ids(builder, given, prompt, sample, err)
              : fail(err, ERROR_USER, "prompt must be a string, a list of token ids, or a list of either")))
        return false;
    limit_length(builder, prompt, sample);
    if (request->reply.echoes && request->reply.lists_logprobs) {
        sample->scores_prompt = true;
        sample->first_scored = 1;
        sample->prompt_top = sample->completion_top;
    }
    return !(request->reply.echoes || request->reply.lists_token_ids) ||
           (prompt->tokens = keep(builder->out, sample->prompt, (size_t)prompt->length * sizeof(int32_t), err));
}

static bool keep_strings(const struct chat_request *request, struct prompts *out, struct error *err)
{
    const struct sampling_params *sampling = &request->sampling;
    out->stop_count = sampling->stop_string_count;
    out->stops = keep(out, sampling->stop_strings, (size_t)out->stop_count * sizeof *out->stops, err);
    for (int i = 0; out->stops && i < out->stop_count; i++)
        if (!(out->stops[i] = keep(out, out->stops[i], strlen(out->stops[i]) + 1, err)))
            return false;
    return out->stops && (out->model = keep(out, request->model, strlen(request->model) + 1, err));
}

bool prompts_make(struct http_request *http, const struct chat_request *request, struct prompts *out,
                  struct stream_request *samples, struct error *err)
{
    int count = request->prompts ? (int)json_array_size(request->prompts) : 1;
    *out = (struct prompts){.options = request->reply,
                            .count = count,
                            .choices_each = request->sampling.completion_count,
                            .top = request->sampling.completion_top,
                            .memory = (size_t)count * sizeof *out->list};
    struct named_weights *weights = arena_new(&http->body_arena, 1, sizeof *weights, err);
    struct sampling_params *list = arena_new(&http->body_arena, (size_t)count, sizeof *list, err);
    *samples = (struct stream_request){weights, list, count, request->reply.streams};
    if (!weights || !list || !(out->list = arena_new(&out->arena, (size_t)count, sizeof *out->list, err)) ||
        !keep_strings(request, out, err) || !prompts_find_weights(http, request->model, weights, err) ||
        !(out->tokenizer = chat_models_tokenizer(http->service->chat_models, weights->group, err)))
        return false;
    const struct model_config *config = &engine_model(http->engine, weights->group)->config;
    struct builder builder = {http, request, out, weights->group, config->context_length, config->vocab_size};
    for (int i = 0; i < count; i++)
        if (!make_prompt(&builder, i, &list[i], err))
            return count > 1 && fail_within(err, "prompt[%d]", i);
    return true;
}

void prompts_free(struct prompts *prompts)
{
    chat_prompt_free(&prompts->chat);
    arena_free(&prompts->arena);
}

bool prompts_count_tokens(struct http_request *http, const struct chat_request *request, size_t *count,
                          struct error *err)
{
    struct named_weights weights;
    struct prompt_images images = {0};
    struct chat_prompt prompt = {0};
    const struct chat_format *format = prompts_find_weights(http, request->model, &weights, err)
                                           ? read_images_and_find_format(http, request, weights.group, &images, err)
                                           : NULL;
    bool ok = format && chat_prompt_make(format, &request->conversation, INT_MAX, &prompt, err);
    *count = prompt_images_length(&images, &prompt);
    chat_prompt_free(&prompt);
    return ok;
}
