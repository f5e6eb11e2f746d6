/* An archive that is made as it is read. */
#pragma once

#include "base/stream.h"

/* A tar of files at its top level. It takes over the sources, also when it fails, as it does if one is NULL. */
struct stream *tar_stream(const char *const *names, struct stream **files, int count, struct error *err);
