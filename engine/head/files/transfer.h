/* Moves adapters between the workers and the state directory. Each parameter passes through the head once, to or from
 * its owner in one replica, and the head holds only one window of the file at a time. The workers go on with other
 * commands meanwhile (engine/worker/transfer.h). */
#pragma once

#include "engine/command.h"
#include "engine/store/files.h"

struct group;
struct workers;

/* The pieces that travel between the head and the ranks of one replica. */
struct piece_stream {
    struct workers *workers;
    int tag, replica, ranks;
    struct lora_layout *layouts; /* [ranks] */
    float *values;               /* of one window */
    struct arena arena;          /* holds those */
};

/* An export in progress: a replica has copied an adapter and is ready to send the copy. */
struct adapter_export {
    struct piece_stream stream;
    const struct run_record *run;
    struct adapter_header header;
};

/* Has a replica copy an adapter of the run. A negative `steps` leaves out the optimizer's state. If this succeeds, the
 * caller must call transfer_write_export, because the workers are going to send. */
bool transfer_begin_export(struct group *group, uint64_t adapter, const struct run_record *run, int64_t steps,
                           struct adapter_export *out, struct error *err);

/* Receives the export into a new file of the store, and gives the file's name. `checkpoint` is NULL unless the file is
 * to be one, and then gets its size. Whether or not this succeeds, the caller must later call files_unprotect. */
bool transfer_write_export(struct group *group, struct adapter_export *export, struct checkpoint_record *checkpoint,
                           char file[STORE_FILE_NAME_SIZE], struct error *err);

/* Opens an adapter file of the store, and checks that it is for the group's model. Close the reader even if this
 * fails. */
bool transfer_open(struct group *group, const char *file, struct adapter_reader *reader, struct error *err);

/* Checks that a file can be imported into a run with this config, with or without the optimizer's state. */
bool transfer_check_fits(const struct adapter_header *header, const struct lora_config *lora, bool with_state,
                         struct error *err);

struct import_options {
    bool optimizer;   /* send the optimizer's state too */
    bool only_finite; /* fail if a number that is sent is infinite or NaN */
};

/* Sends the file's arrays into an adapter that it fits, on every awake worker. After a failure
 * the caller must drop the adapter, which also frees what the workers have received. */
bool transfer_import(struct group *group, struct adapter_reader *reader, struct import_options options,
                     uint64_t adapter, struct error *err);
