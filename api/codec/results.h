/* Encodes a future's result as the SDK expects it. */
#pragma once

#include "base/stream.h"
#include "engine/request.h"

#include <jansson.h>

/* Returns whether the result has arrays, as those of training and sampling do. Such a result is sent as a stream. */
bool result_has_arrays(const struct result *result);

/* Returns a result without arrays as JSON, or NULL if memory runs out. */
json_t *result_to_json(const struct result *result);

/* Returns a stream of a result with arrays, as protobuf or JSON. Its size is unknown. A sample that asked for
 * target_prompt_logprobs, prompt_alt_tokens_k or topk_sample_logprobs can only be protobuf: its JSON is an error
 * message.
 *
 * The stream reads the result's arrays in place. If it is made, it takes over the arena and leaves it empty, and calls
 * `release(owner)` when it is destroyed. */
struct stream *result_to_stream(const struct result *result, struct arena *arena, bool as_protobuf,
                                void (*release)(void *owner), void *owner, struct error *err);
