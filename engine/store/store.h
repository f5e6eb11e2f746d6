/* The state directory: its lock, its database, and the adapter files that the database refers to.
 *
 * A file is complete and synced before any row names it, is never changed, and is removed once no row names it. Any
 * thread may call any function of this folder, and all of them may wait for the disk. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define STORE_KEY_SIZE 64
#define STORE_FILE_NAME_SIZE 48

struct store;

/* Opens the state directory, and creates what is missing in it. Fails with ERROR_USER if another server is using it. */
struct store *store_open(const char *directory, struct error *err);
void store_close(struct store *store);

#define STORE_SERVER_LOCK "lock"
#define STORE_LAUNCH_LOCK "launch.lock"

/* Creates the directory if need be, and takes one of its locks. Returns the descriptor that holds it, or -1. */
int store_lock(const char *directory, const char *name, struct error *err);

/* Waits up to `seconds` for nobody to hold the lock, and returns whether nobody does. */
bool store_lock_is_free(const char *directory, const char *name, double seconds);

const char *store_directory(const struct store *store);

/* Returns the administrator's API key, which is made on the first start. */
const char *store_admin_key(const struct store *store);

/* These remember the port that was picked for --port 0, across restarts. It reads as 0 if none was. */
bool store_read_port(struct store *store, int *port, struct error *err);
bool store_write_port(struct store *store, int port, struct error *err);

/* store_protect_new_file picks a name for a new adapter file, and protects that file from store_sweep while it is
 * written. `name` must stay valid until store_unprotect_file, which ends the protection and sweeps. So the file
 * survives only if a row that names it has been committed by then. */
bool store_protect_new_file(struct store *store, char name[STORE_FILE_NAME_SIZE], struct error *err);
void store_unprotect_file(struct store *store, const char *name);
bool store_file_path(const struct store *store, const char *name, char out[PATH_MAX], struct error *err);

/* Forgets expired checkpoints, and removes the files that no row names. After a failure, the next sweep tries again. */
void store_sweep(struct store *store);
