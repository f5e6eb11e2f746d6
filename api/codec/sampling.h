/* The JSON body of asample. */
#pragma once

#include "base/memory.h"
#include "engine/request.h"

#include <jansson.h>

/* Reads all but the number of samples. What it gives lives in the JSON or in the arena. */
bool sampling_decode(const json_t *body, struct arena *arena, struct sampling_params *out, struct error *err);
