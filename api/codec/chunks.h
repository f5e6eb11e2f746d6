/* Reads a model input, which is a list of chunks. Training requests and prompts have the same chunks. */
#pragma once

#include "api/codec/wire.pb-c.h"
#include "engine/request.h"

#include <jansson.h>

/* Converts the JSON form of a model input to the protobuf form, in the arena. The result may point into `input`. */
bool chunks_from_json(const json_t *input, struct arena *arena, Wire__Chunk ***chunks, size_t *count,
                      struct error *err);

/* Checks the chunks' images, and joins the chunks. An error names the chunk at fault. */
bool chunks_read(Wire__Chunk *const *chunks, size_t count, struct input_reader *reader, struct model_input *out,
                 struct error *err);
