/* Images that go with a message. */
#pragma once

#include "base/error.h"

#include <jansson.h>

/* Reads an image's file, and returns a new reference to a part of a message that holds it. The path may begin with
 * "~/". The server finds out whether the file is an image, and of which format. */
json_t *attachment_read(const char *path, struct error *err);
