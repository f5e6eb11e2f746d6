/* Declarations that only the files of engine/store/ use. */
#pragma once

#include "base/table.h"
#include "engine/store/blobs.h"
#include "engine/store/history.h"
#include "engine/store/records.h"

#include <pthread.h>

#define DATABASE_FILE "tinkerd.db"
#define DATABASE_LOG_FILE DATABASE_FILE "-wal"

/* The base model of a recovered file that has no label, until a start finds a served model with its fingerprint. */
#define UNKNOWN_BASE_MODEL "(unknown)"

struct store {
    char directory[PATH_MAX];
    int lock_file;
    struct database *database;
    struct history history;
    char admin_key[STORE_KEY_SIZE];

    pthread_mutex_t lock;           /* guards the table below, and the sweep; taken before the database's lock */
    struct table files_in_progress; /* the names of files being written; each writer owns its string */
};

/* Returns a store without a lock or a database, which store_close frees. */
struct store *store_create(const char *directory, struct error *err);

extern const char *const schema_migrations[];
extern const int schema_format;

/* SQL for the checksums of a row of `runs` and of `entries`. */
#define RUN_CHECKSUM                                                                                              \
    "checksum(id, rank, train_attention, train_mlp, train_unembed, seed, token_budget, snapshot, snapshot_entry," \
    " optimizer)"
#define ENTRY_CHECKSUM "checksum(run, number, previous, seq_id, state, replicas, folded, file, request_checksum)"

/* The columns that read_run reads. */
#define RUN_COLUMNS                                                                                             \
    "runs.number, runs.id, session, base_model, fingerprint, rank, train_attention, train_mlp, train_unembed, " \
    "optimizer, seed, token_budget, group_name, runs.resources, tenant"

/* Call these within a transaction. */
void read_run(struct database *database, struct run_record *run);
void insert_sampler(struct database *database, const struct sampler_record *sampler);
void insert_checkpoint(struct database *database, const struct checkpoint_record *checkpoint);
int64_t insert_entry(struct database *database, int64_t run, int64_t seq_id, const struct blob *request);

/* Updates an entry's checksum after a change to its row. */
void seal_entry(struct database *database, int64_t entry);
