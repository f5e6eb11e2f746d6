/* Images that go with a message. */
#pragma once

#include "base/error.h"

#include <jansson.h>

/* Reads and checks an image's file, and returns a new reference to a part of a message that holds it. The path may
 * begin with "~/". */
json_t *attachment_read(const char *path, struct error *err);
