/* The life of the adapter files.
 *
 * A file is complete and synced before any row refers to it, and is never changed. It is deleted only if the database
 * lists it in the table `unused_files`, which it enters at two moments: before it is written, in case the write is
 * never finished, and when a row stops referring to it. So a file that the database has never heard of is never
 * deleted, and the cost of a sweep does not depend on how many files there are. */
#pragma once

#include "engine/store/adapter_file.h"
#include "engine/store/database.h"
#include "engine/store/records.h"

#define ADAPTERS_FOLDER "adapters"

bool files_path(const struct store *store, const char *name, char out[PATH_MAX], struct error *err);

/* Picks a name for a new file of the run's adapter, and opens the writer. `checkpoint` is what the file will be, or
 * NULL for a snapshot or an ephemeral sampler. A failure shows when the writer is committed.
 *
 * The file is protected from sweeps until files_unprotect, which the caller must call in any case, and until when
 * `name` must stay valid. The file survives that call only if a row that refers to it has been committed. */
void files_create(struct store *store, const struct run_record *run, const struct checkpoint_record *checkpoint,
                  const struct adapter_header *header, char name[STORE_FILE_NAME_SIZE], struct adapter_writer *writer,
                  struct error *err);
void files_unprotect(struct store *store, const char *name);

/* Deletes the files that are no longer used. After a failure, the next sweep tries again. */
void files_sweep(struct store *store);

/* Appends the names of the complete files that the database does not know, as char[STORE_FILE_NAME_SIZE]. With a NULL
 * database, those are all of them. */
bool files_list_unknown(const char *directory, struct database *database, struct buffer *names, struct error *err);

/* Deletes what is left of the files that were being written during a crash. Call before any file is created. */
void files_remove_drafts(struct store *store);
