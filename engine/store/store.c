#include "engine/store/store.h"

#include "base/file.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/store/internal.h"
#include "engine/store/keys.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* A start waits this long for the lock, because the ranks of a job whose mpirun was killed live on for a second. */
#define LOCK_WAIT_SECONDS 3.0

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
    int lock = file_make_directory(directory, 0700, err) ? lock_within(directory, name, LOCK_WAIT_SECONDS, err) : -1;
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

struct store *store_open(const char *directory, struct error *err)
{
    struct store *store = memory_new(1, sizeof *store, err);
    if (!store)
        return NULL;
    pthread_mutex_init(&store->lock, NULL);
    char database[PATH_MAX], adapters[PATH_MAX];
    bool ok = file_path(store->directory, err, "%s", directory) &&
              file_path(database, err, "%s/tinkerd.db", directory) && store_file_path(store, "", adapters, err);
    store->lock_file = ok ? store_lock(directory, STORE_SERVER_LOCK, err) : -1;
    ok = store->lock_file >= 0;
    /* Without the database, every adapter file would look unused and be removed. */
    if (ok && !file_exists(database) && file_exists(adapters) && rmdir(adapters) != 0)
        ok = fail(err, ERROR_USER, "%s is missing, though %s has files: restore it, or use another --state-dir",
                  database, adapters);
    store->database = ok ? database_open(database, schema_migrations, schema_format, err) : NULL;
    if (!store->database || !file_make_directory(adapters, 0700, err) ||
        !keys_load_admin(directory, store->admin_key, err)) {
        store_close(store);
        return NULL;
    }
    store_sweep(store);
    return store;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    database_close(store->database);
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

bool store_file_path(const struct store *store, const char *name, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/adapters/%s", store->directory, name);
}

bool store_protect_new_file(struct store *store, char name[STORE_FILE_NAME_SIZE], struct error *err)
{
    text_copy(name, STORE_FILE_NAME_SIZE, secret_hex(16).text);
    pthread_mutex_lock(&store->lock);
    bool ok = table_add(&store->files_in_progress, name, name, err);
    pthread_mutex_unlock(&store->lock);
    return ok;
}

void store_unprotect_file(struct store *store, const char *name)
{
    pthread_mutex_lock(&store->lock);
    table_remove(&store->files_in_progress, name);
    pthread_mutex_unlock(&store->lock);
    store_sweep(store);
}

static bool list_named_files(struct store *store, struct arena *arena, struct table *names, struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_CRASH, err);
    bool in_doubt = database_is_in_doubt(database);
    database_query(database, "SELECT name FROM files WHERE name IS NOT NULL", NULL);
    while (database_next(database)) {
        char *name = arena_new(arena, STORE_FILE_NAME_SIZE, 1, err);
        if (name)
            database_text(database, name, STORE_FILE_NAME_SIZE);
        if (!name || !table_add(names, name, name, err))
            database_abort(database);
    }
    return database_end(database) && !in_doubt;
}

void store_sweep(struct store *store)
{
    struct error ignored;
    database_begin(store->database, SURVIVES_POWER_LOSS, &ignored);
    database_query(store->database, "SELECT 1 FROM checkpoints WHERE expires <= ?", VALUES(INTEGER(time(NULL))));
    if (database_next(store->database))
        database_execute(store->database, "DELETE FROM checkpoints WHERE expires <= ?", VALUES(INTEGER(time(NULL))));
    (void)database_end(store->database);

    struct arena arena = {0};
    struct table named = {0};
    char path[PATH_MAX];
    pthread_mutex_lock(&store->lock);
    DIR *folder = list_named_files(store, &arena, &named, &ignored) && store_file_path(store, "", path, &ignored)
                      ? opendir(path)
                      : NULL;
    for (struct dirent *file; folder && (file = readdir(folder));) {
        char name[STORE_FILE_NAME_SIZE]; /* without the suffix of a temporary file */
        text_format(name, sizeof name, "%.*s", (int)strcspn(file->d_name, "."), file->d_name);
        if (name[0] && !table_get(&named, name) && !table_get(&store->files_in_progress, name))
            (void)unlinkat(dirfd(folder), file->d_name, 0);
    }
    pthread_mutex_unlock(&store->lock);
    if (folder)
        closedir(folder);
    table_free(&named);
    arena_free(&arena);
}
