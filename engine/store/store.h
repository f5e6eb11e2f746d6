/* The state directory: its lock, its database, and the adapter files that the database refers to (files.h).
 *
 * Any thread may call any function of this folder, and all of them may wait for the disk. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define STORE_KEY_SIZE 64
#define STORE_FILE_NAME_SIZE 48

struct store;

/* Opens the state directory, and creates what is missing in it. Fails with ERROR_USER if another server is using it,
 * or if its database has lost work (history.h). */
struct store *store_open(const char *directory, struct error *err);
void store_close(struct store *store);

#define STORE_SERVER_LOCK "lock"
#define STORE_LAUNCH_LOCK "launch.lock"

/* How long to wait for a lock, because the ranks of a job whose mpirun was killed live on for a second. */
#define STORE_LOCK_WAIT_SECONDS 3.0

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

/* Forgets expired checkpoints, writes missing labels and deletes unused files. After a failure, the next call tries
 * again. */
void store_tidy(struct store *store);
