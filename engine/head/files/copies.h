/* Checkpoints from one tenant or project to another. This waits for the disk. */
#pragma once

#include "engine/head/engine.h"

/* The copy shares the source's file. `request` tells a repeated call from a new one, and may be NULL. */
bool copies_make(struct engine *engine, const struct tenant *tenant, const char *source, const char *project,
                 int64_t lifetime, const char *request, char path[CHECKPOINT_PATH_SIZE], struct error *err);
