/* Declarations that only the files of engine/store/ use. */
#pragma once

#include "base/table.h"
#include "engine/store/database.h"
#include "engine/store/records.h"

#include <pthread.h>

struct store {
    char directory[PATH_MAX];
    int lock_file;
    struct database *database;
    char admin_key[STORE_KEY_SIZE];

    pthread_mutex_t lock;           /* guards the table below; taken before the database's lock */
    struct table files_in_progress; /* the names of files being written; each writer owns its string */
};

extern const char *const schema_migrations[];
extern const int schema_format;

/* Call these within a transaction. */
void insert_sampler(struct database *database, const struct sampler_record *sampler);
void insert_checkpoint(struct database *database, const struct checkpoint_record *checkpoint);
int64_t insert_entry(struct database *database, int64_t run, int64_t seq_id, const struct buffer *request);
