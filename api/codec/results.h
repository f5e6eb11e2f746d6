/* Encodes a future's result as the SDK expects it. */
#pragma once

#include "engine/request.h"

#include <jansson.h>

/* Returns whether the result has a protobuf form, as those of training and sampling do. A sample that asked for
 * target_prompt_logprobs, prompt_alt_tokens_k or topk_sample_logprobs has only that form: its JSON is an error
 * message. */
bool result_is_protobuf(const struct result *result);

/* Appends the message to `out`. The arena is used for temporary data. */
bool result_to_protobuf(const struct result *result, struct arena *arena, struct buffer *out, struct error *err);

/* Returns NULL if memory runs out. */
json_t *result_to_json(const struct result *result);
