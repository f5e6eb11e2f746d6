/* A chat request is what the OpenAI and Anthropic routes have in common. Its path through this folder:
 *
 *     openai.c, anthropic.c     parse the body into a chat request
 *     content_reader.c          reads the texts and images of each message
 *     image_parts.c             takes the images' files out of the body
 *     prompts.c                 finds the weights, and makes the prompts' tokens and their sampling parameters
 *     prompt_images.c           checks the images, and puts them into the prompt
 *     reply.c                   starts the samples, and writes the response as their tokens arrive
 *     choice.c                  turns one completion's tokens into reasoning, content and tool calls
 *     *_reply.c                 give the response its API's shape */
#pragma once

#include "engine/request.h"
#include "text/chat/chat.h"

#define CHAT_MAX_PROMPTS 2048 /* in one request to /completions */

/* What a client wants to see of its samples. */
struct reply_options {
    const struct reply_shape *shape;
    bool streams, streams_usage;
    bool echoes; /* a choice begins with its prompt */
    bool lists_logprobs, lists_token_ids;
    bool separates_reasoning, hides_reasoning;
    bool keeps_special_tokens;
    bool ends_after_tool_call; /* the reply has one call at most */
};

/* An image as the client sent it. */
struct chat_image {
    struct image_file file;
    const char *name; /* where it is in the body, for errors */
};

/* Its pointers refer to the body or the arena that it was parsed with, except for what
 * chat_request_free frees. */
struct chat_request {
    const char *model;

    /* It has either a conversation, with messages, or prompts. */
    struct conversation conversation;
    struct buffer images;   /* struct chat_image: the conversation's, by their indices */
    json_t *prompts;        /* a list, not empty, of strings or of lists of token ids */
    bool adds_start_tokens; /* to a prompt that is a string */

    /* It has no prompt yet. Its max_tokens may be 0, and may exceed what the context has room for. */
    struct sampling_params sampling;
    bool has_seed;
    struct reply_options reply;
};

static inline void chat_request_free(struct chat_request *request)
{
    json_decref(request->conversation.messages);
    json_decref(request->conversation.tools);
    json_decref(request->prompts);
    buffer_free(&request->images);
}

/* Fills in a zeroed request, which the caller frees even after a failure. A field that is not supported is refused. */
typedef bool chat_parser(const json_t *body, struct arena *arena, struct chat_request *out, struct error *err);
chat_parser openai_parse_chat_completion, openai_parse_completion, anthropic_parse_message, anthropic_parse_token_count;
