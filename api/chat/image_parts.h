/* Reads the file out of each API's form of an image. The file must be in the request: the server fetches nothing. */
#pragma once

#include "engine/request.h"

#include <jansson.h>

/* A part of a message's content that holds an image. */
struct image_part_form {
    const char *type;

    /* Puts the file's bytes in the arena. It does not check that they are an image. */
    bool (*read)(const json_t *part, struct arena *arena, struct image_file *out, struct error *err);
};

extern const struct image_part_form openai_image_part, anthropic_image_part;
