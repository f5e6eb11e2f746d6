/* Encodes a future's result as the SDK expects it. */
#pragma once

#include "engine/request.h"

#include <jansson.h>

/* Returns whether the result has a protobuf form, as those of training and sampling do. Every result has a JSON
 * form, except a sample's with tables of targets, alternatives or each drawn token's top k. */
bool result_is_protobuf(const struct result *result);

/* Appends the message to `out`. The arena is used for temporary data. */
bool result_to_protobuf(const struct result *result, struct arena *arena, struct buffer *out, struct error *err);

/* Returns NULL if memory runs out. */
json_t *result_to_json(const struct result *result);
