/* Parses the JSON body of a sample request, whose route the SDK calls asample. */
#pragma once

#include "base/memory.h"
#include "engine/request.h"

#include <jansson.h>

/* Fills in every field of `out` except completion_count. The others must be zero beforehand. The pointers in `out`
 * point into `body` or the arena. */
bool sampling_parse(const json_t *body, struct arena *arena, struct sampling_params *out, struct error *err);
