/* Adapters on their way in, in PEFT's format. Each has a folder under uploads/ in the state directory, with what was
 * announced and the files that have come, until it is finished or its time is up. These wait for the disk. */
#pragma once

#include "engine/head/engine.h"
#include "model/lora/peft.h"

#include <limits.h>

#define UPLOAD_SECONDS 3600
#define UPLOAD_ID_SIZE 25

struct upload {
    char id[UPLOAD_ID_SIZE];
    size_t largest_file;
};

bool uploads_start(struct engine *engine, const struct tenant *tenant, const char *base_model,
                   const struct lora_config *lora, const char *project, struct upload *out, struct error *err);

/* Where PEFT_CONFIG or PEFT_WEIGHTS of an upload goes. */
bool uploads_file_path(struct engine *engine, const char *id, const char *name, char out[PATH_MAX], struct error *err);

/* Checks the files, and makes a checkpoint of them. A repeated call gives the same one. */
bool uploads_finish(struct engine *engine, const struct tenant *tenant, const char *id, char path[CHECKPOINT_PATH_SIZE],
                    struct error *err);

void uploads_sweep(struct engine *engine);
