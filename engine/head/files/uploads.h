/* Turns adapters that clients upload in PEFT's format into checkpoints. Until an upload is finished or expires, it
 * has a folder under uploads/ in the state directory, with a manifest and the files received so far. These functions
 * wait for the disk. */
#pragma once

#include "engine/head/engine.h"
#include "model/lora/peft.h"

#include <limits.h>

#define UPLOAD_SECONDS 3600
#define UPLOAD_ID_SIZE 25

struct upload {
    char id[UPLOAD_ID_SIZE];
    size_t max_file_size;
};

bool uploads_start(struct engine *engine, const struct tenant *tenant, const char *base_model,
                   const struct lora_config *lora, const char *project, struct upload *out, struct error *err);

/* Gives the path at which to store an upload's PEFT_CONFIG or PEFT_WEIGHTS. */
bool uploads_file_path(struct engine *engine, const char *id, const char *name, char out[PATH_MAX], struct error *err);

/* Checks the uploaded files, and gives the path of the checkpoint made from them. A repeated call gives the same
 * path. */
bool uploads_finish(struct engine *engine, const struct tenant *tenant, const char *id, char path[CHECKPOINT_PATH_SIZE],
                    struct error *err);

/* Removes the folders of expired uploads. */
void uploads_sweep(struct engine *engine);
