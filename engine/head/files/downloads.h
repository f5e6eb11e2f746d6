/* Checkpoints on their way out, in PEFT's format. This waits for the disk.
 */
#pragma once

#include "base/stream.h"
#include "engine/head/engine.h"
#include "model/lora/peft.h"

#define ARCHIVE_NAME "checkpoint.tar"
#define ENCRYPTED_SUFFIX ".age"

/* A file of a checkpoint: PEFT_CONFIG or PEFT_WEIGHTS, with ENCRYPTED_SUFFIX if it has recipients, or else ARCHIVE_NAME
 * for both. A damaged checkpoint makes it fail before its last bytes. */
struct stream *downloads_open(struct engine *engine, const struct checkpoint_record *checkpoint,
                              const struct run_record *run, const char *name, struct error *err);
