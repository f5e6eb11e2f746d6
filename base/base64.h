#pragma once

#include "base/memory.h"

#include <stdint.h>

/* Decodes base64 into the arena. The text may have line breaks, lack its padding, or use the URL-safe alphabet. */
bool base64_decode(const char *text, size_t size, struct arena *arena, const uint8_t **bytes, size_t *count,
                   struct error *err);
