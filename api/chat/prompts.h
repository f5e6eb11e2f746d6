/* Turns a chat request into samples: finds the weights that it names, and makes its prompts. This may wait for the
 * disk, and take seconds. */
#pragma once

#include "api/chat/request.h"
#include "api/http_request.h"
#include "engine/head/sampling/streams.h"

/* What a reply needs to know of one prompt. */
struct prompt {
    int length;            /* in tokens */
    int max_tokens;        /* of each of its completions; may be 0 */
    bool context_is_limit; /* the request asked for more than that, but the context has no room */
    const int32_t *tokens; /* NULL unless the reply echoes or lists them */
    int start_count;       /* how many of the tokens were put before its text */
    const char *text;      /* NULL unless the reply echoes it */
    size_t text_size;
};

/* What is kept of a request for as long as its reply is being written. A zeroed structure is empty. */
struct prompts {
    const char *model; /* as the client named it */
    const struct tokenizer *tokenizer;
    struct reply_options options;
    int count, choices_each;
    struct prompt *list;
    int top; /* how many of the likeliest tokens are listed at each position */
    const char **stops;
    int stop_count;
    bool strips_space;       /* a reply begins a text, and this tokenizer puts a space before each text */
    struct chat_prompt chat; /* for a conversation; its tokens and images have been freed */
    struct arena arena;
    size_t memory; /* about how many bytes all this takes */
};

/* Fills in `out`, which the caller frees even after a failure, and `samples`, which point into the request's body. */
bool prompts_make(struct http_request *http, const struct chat_request *request, struct prompts *out,
                  struct stream_request *samples, struct error *err);
void prompts_free(struct prompts *prompts);

/* Gives the length of a conversation's prompt, even if the context is too short for it. */
bool prompts_count_tokens(struct http_request *http, const struct chat_request *request, size_t *count,
                          struct error *err);

/* Finds the weights for a `model`: a base model, a checkpoint's path, or both with a semicolon between them. */
bool prompts_find_weights(struct http_request *http, const char *model, struct named_weights *out, struct error *err);
