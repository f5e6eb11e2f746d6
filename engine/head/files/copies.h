/* Copies a checkpoint to another tenant or project. This waits for the disk. */
#pragma once

#include "engine/head/engine.h"

/* Gives the path of the copy, which shares the source's file. `request` is the client's id for this call, so that a
 * repeat gives the same copy; it may be NULL. */
bool copies_make(struct engine *engine, const struct tenant *tenant, const char *source, const char *project,
                 int64_t lifetime, const char *request, char path[CHECKPOINT_PATH_SIZE], struct error *err);
