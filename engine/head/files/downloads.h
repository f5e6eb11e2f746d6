/* Streams checkpoints to clients, in PEFT's format. This waits for the disk. */
#pragma once

#include "base/stream.h"
#include "engine/head/engine.h"
#include "model/lora/peft.h"

#define ARCHIVE_NAME "checkpoint.tar"
#define ENCRYPTED_SUFFIX ".age"

/* Opens one file of a checkpoint. `name` is PEFT_CONFIG or PEFT_WEIGHTS, followed by ENCRYPTED_SUFFIX if the
 * checkpoint has recipients; or ARCHIVE_NAME, for a tar of both that is not encrypted. If the checkpoint is damaged,
 * the stream fails before its last bytes. */
struct stream *downloads_open(struct engine *engine, const struct checkpoint_record *checkpoint,
                              const struct run_record *run, const char *name, struct error *err);
