/* Adapters between the workers and the state directory, a chunk at a time. */
#pragma once

#include "engine/command.h"
#include "engine/store/adapter_file.h"
#include "engine/store/store.h"

struct group;

/* An adapter that a worker has copied, and is waiting to send. It may change on the workers meanwhile. */
struct export
{
    int tag;
    struct adapter_header header;
};

/* `steps` is negative to leave out the optimizer. Once this has succeeded, the export must be written. */
bool transfer_begin_export(struct group *group, uint64_t adapter, const struct lora_config *lora, int64_t steps,
                           struct export *out, struct error *err);

/* To a new file of the store. Whether or not this succeeds, the caller must then settle that file. */
bool transfer_write_export(struct group *group, const struct export *export, char file[STORE_FILE_NAME_SIZE],
                           struct error *err);

/* Opens a file of the store and checks that it is for the served model. Close the reader in any case. */
bool transfer_open(struct group *group, const char *file, struct adapter_reader *reader, struct error *err);

/* Into an adapter of the same LoRA settings. After a failure the adapter's content is undefined: drop it. */
bool transfer_import(struct group *group, struct adapter_reader *reader, bool optimizer, uint64_t adapter,
                     struct error *err);
