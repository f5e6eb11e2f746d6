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

/* Creates what is missing. Fails with ERROR_USER if another server has the directory. */
struct store *store_open(const char *directory, struct error *err);
void store_close(struct store *store);

#define STORE_SERVER_LOCK "lock"
#define STORE_LAUNCH_LOCK "launch.lock"

/* Creates the directory if need be, and takes one of its locks. Returns the descriptor that holds it, or -1. */
int store_lock(const char *directory, const char *name, struct error *err);

/* Waits up to `seconds` for nobody to hold the lock, and returns whether nobody does. */
bool store_lock_is_free(const char *directory, const char *name, double seconds);

const char *store_directory(const struct store *store);

/* The administrator's API key. It is made on the first start. */
const char *store_admin_key(const struct store *store);

/* The port that was picked for --port 0, or 0 if none was. */
bool store_read_port(struct store *store, int *port, struct error *err);
bool store_write_port(struct store *store, int port, struct error *err);

/* Names a file that is about to be written, and spares it from sweeping until store_end_file. By then, a row that
 * names it has been committed, or else it is swept away with the files that such a row replaced. */
bool store_begin_file(struct store *store, char name[STORE_FILE_NAME_SIZE], struct error *err);
void store_end_file(struct store *store, const char *name);
bool store_file_path(const struct store *store, const char *name, char out[PATH_MAX], struct error *err);

/* Forgets expired checkpoints, and removes the files that no row names. A failure only leaves them for next time. */
void store_sweep(struct store *store);
