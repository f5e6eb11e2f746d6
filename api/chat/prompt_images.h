/* Checks a conversation's images, and puts them where its prompt has their placeholders. */
#pragma once

#include "api/chat/request.h"

struct prompt_images {
    struct input_reader reader;
    const struct image **each; /* by their indices in the conversation */
    size_t count;
    size_t added_tokens; /* how many more they have than their placeholders */
};

/* Fails if the model takes no images or one is bad, and names that image. The results are in the arena, and point at
 * the request's files. */
bool prompt_images_read(const struct chat_request *request, const struct model_config *config, struct arena *arena,
                        struct prompt_images *out, struct error *err);

/* Returns the length of the prompt with its images. */
size_t prompt_images_length(const struct prompt_images *images, const struct chat_prompt *prompt);

/* Makes the model's input, in the same arena. */
bool prompt_images_join(const struct prompt_images *images, const struct chat_prompt *prompt, struct model_input *out,
                        struct error *err);
