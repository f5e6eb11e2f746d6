/* An archive that is made as it is read. */
#pragma once

#include "base/source.h"

/* A tar of files at its top level. It takes over the sources, also when it fails, as it does if one is NULL. */
struct source *tar_source(const char *const *names, struct source **files, int count, struct error *err);
