#include "engine/store/store.h"

#include "base/file.h"
#include "base/log.h"
#include "engine/store/blobs.h"
#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/keys.h"
#include "engine/store/labels.h"
#include "engine/store/reserve.h"
#include "engine/store/unstored.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int lock_within(const char *directory, const char *name, double seconds, struct error *err)
{
    char path[PATH_MAX];
    return file_path(path, err, "%s/%s", directory, name) ? file_lock(path, seconds, err) : -1;
}

bool store_lock_is_free(const char *directory, const char *name, double seconds)
{
    struct error err;
    int lock = lock_within(directory, name, seconds, &err);
    if (lock >= 0)
        close(lock);
    return lock >= 0 || err.kind != ERROR_USER;
}

int store_lock(const char *directory, const char *name, struct error *err)
{
    int lock =
        file_make_directory(directory, 0700, err) ? lock_within(directory, name, STORE_LOCK_WAIT_SECONDS, err) : -1;
    if (lock >= 0)
        return lock;
    if (err->kind == ERROR_USER)
        error_set(err, ERROR_USER,
                  "the state directory %s is in use by another tinkerd: stop it, or give another --state-dir",
                  directory);
    else
        error_wrap(err, "the state directory (--state-dir) cannot be used");
    err->kind = ERROR_USER;
    return -1;
}

static bool open_database(struct store *store, struct error *err)
{
    char path[PATH_MAX];
    if (!file_path(path, err, "%s/" DATABASE_FILE, store->directory))
        return false;
    enum database_condition condition = history_open_database(store->directory, path, &store->database, err);
    if (condition == CONDITION_BEHIND || condition == CONDITION_UNUSABLE) {
        struct error cause = *err;
        error_set(err, ERROR_USER,
                  "%s. Nothing has been changed. Put the right database back, or run `tinkerd recover` to rebuild the "
                  "list of checkpoints from their files",
                  cause.message);
    }
    return condition == CONDITION_WHOLE && database_migrate(store->database, schema_migrations, schema_format, err) &&
           history_start(&store->history, store->directory, store->database, err);
}

static bool make_folders(const char *directory, struct error *err)
{
    static const char *const folders[] = {ADAPTERS_FOLDER, BLOBS_FOLDER, LABELS_FOLDER, UNSTORED_FOLDER};
    char path[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (!file_path(path, err, "%s/%s", directory, folders[i]) || !file_make_directory(path, 0700, err))
            return false;
    return true;
}

static void warn_of_unknown_files(struct store *store)
{
    struct buffer names = {0};
    struct error ignored;
    if (files_list_unknown(store->directory, store->database, &names, &ignored) && names.size > 0)
        log_warning("%s/" ADAPTERS_FOLDER
                    " has %zu file(s) that the database does not name, such as %s: they are kept, "
                    "and `tinkerd recover` makes checkpoints of them",
                    store->directory, names.size / STORE_FILE_NAME_SIZE, (const char *)names.data);
    buffer_free(&names);
}

struct store *store_create(const char *directory, struct error *err)
{
    struct store *store = memory_new(1, sizeof *store, err);
    if (!store)
        return NULL;
    pthread_mutex_init(&store->lock, NULL);
    store->lock_file = store->history.file = -1;
    if (file_path(store->directory, err, "%s", directory))
        return store;
    free(store);
    return NULL;
}

struct store *store_open(const char *directory, struct error *err)
{
    struct store *store = store_create(directory, err);
    if (store)
        store->lock_file = store_lock(directory, STORE_SERVER_LOCK, err);
    if (!store || store->lock_file < 0 || !open_database(store, err) || !make_folders(directory, err) ||
        !keys_load_admin(directory, store->admin_key, err)) {
        store_close(store);
        return NULL;
    }
    files_remove_drafts(store);
    blobs_remove_orphans(store);
    labels_find_lost(store);
    store_tidy(store);
    warn_of_unknown_files(store);
    return store;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    database_close(store->database);
    history_close(&store->history);
    if (store->lock_file >= 0)
        close(store->lock_file);
    table_free(&store->files_in_progress);
    free(store);
}

const char *store_directory(const struct store *store)
{
    return store->directory;
}

const char *store_admin_key(const struct store *store)
{
    return store->admin_key;
}

bool store_read_port(struct store *store, int *port, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    database_query(store->database, "SELECT value FROM settings WHERE name = 'port'", NULL);
    *port = database_next(store->database) ? (int)database_integer(store->database) : 0;
    return database_end(store->database);
}

bool store_write_port(struct store *store, int port, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "REPLACE INTO settings VALUES ('port', ?)", VALUES(INTEGER(port)));
    return database_end(store->database);
}

static bool forget_expired(struct database *database)
{
    struct error ignored;
    database_begin(database, SURVIVES_POWER_LOSS, &ignored);
    database_query(database, "SELECT 1 FROM checkpoints WHERE expires <= ?", VALUES(INTEGER(time(NULL))));
    if (database_next(database))
        database_execute(database, "DELETE FROM checkpoints WHERE expires <= ?", VALUES(INTEGER(time(NULL))));
    return database_end(database);
}

void store_tidy(struct store *store)
{
    while (!forget_expired(store->database) && reserve_release(store->directory))
        continue;
    labels_write_missing(store);
    files_sweep(store);
}
