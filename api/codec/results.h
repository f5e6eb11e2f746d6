/* A future's result, as the SDK expects it. */
#pragma once

#include "engine/request.h"

#include <jansson.h>

/* Logprobs and samples travel as protobuf, if the client takes that, and all else as JSON. */
bool result_is_protobuf(const struct result *result);

bool result_to_protobuf(const struct result *result, struct arena *arena, struct buffer *out, struct error *err);

/* NULL if memory runs out. */
json_t *result_to_json(const struct result *result);
