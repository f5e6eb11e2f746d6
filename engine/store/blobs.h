/* The journal's requests and results. A small one is a value in the database. A large one is a file in journal/,
 * because writing or reading it in the database would keep every other key waiting for the database's lock.
 *
 * Such a file is synced before a row names it, and a sweep deletes it after the row (files.h). */
#pragma once

#include "base/memory.h"
#include "engine/store/database.h"
#include "engine/store/store.h"

#define BLOBS_FOLDER "journal"
#define BLOB_MAX_IN_DATABASE MIB

/* What the database holds of a blob. */
struct blob {
    struct buffer bytes; /* empty if there is a file */
    char file[STORE_FILE_NAME_SIZE];
    int64_t size, checksum;
};

/* SQL for the tables `requests` and `results`: the size of a row's blob, and the columns that BLOB_VALUES gives. */
#define BLOB_SIZE "coalesce(file_size, length(bytes))"
#define BLOB_COLUMNS "(entry, bytes, file_name, file_size) VALUES (?1, ?2, ?3, iif(?3 IS NULL, NULL, ?4))"
#define BLOB_VALUES(entry, blob) VALUES(INTEGER(entry), BLOB(&(blob)->bytes), TEXT((blob)->file), INTEGER((blob)->size))

/* Makes a blob of `content`, which must outlive it, and writes its file if it is large. Call this before the
 * transaction that stores the blob, and blobs_discard if that fails. */
bool blobs_prepare(struct store *store, const struct buffer *content, struct blob *out, struct error *err);
void blobs_discard(struct store *store, const struct blob *blob);

/* Completes a blob that has been read from the database, outside the transaction, by reading its file into `bytes` if
 * it has one. Sets `intact` to whether the bytes match the checksum. */
bool blobs_complete(struct store *store, struct blob *blob, bool *intact, struct error *err);

/* Deletes the files that a crash has left without a row. Call before any blob is prepared. */
void blobs_remove_orphans(struct store *store);
