#include "engine/store/files.h"

#include "base/secret.h"
#include "base/text.h"
#include "engine/store/internal.h"
#include "engine/store/labels.h"
#include "engine/store/reserve.h"

#include <dirent.h>
#include <errno.h>
#include <unistd.h>

#define DRAFT_SUFFIX ".draft"

bool files_path(const struct store *store, const char *name, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/" ADAPTERS_FOLDER "/%s", store->directory, name);
}

void files_create(struct store *store, const struct run_record *run, const struct checkpoint_record *checkpoint,
                  const struct adapter_header *header, char name[STORE_FILE_NAME_SIZE], struct adapter_writer *writer,
                  struct error *err)
{
    char path[PATH_MAX];
    *writer = (struct adapter_writer){0};
    text_copy(name, STORE_FILE_NAME_SIZE, secret_hex(16).text);
    pthread_mutex_lock(&store->lock);
    bool ok = table_add(&store->files_in_progress, name, name, err);
    pthread_mutex_unlock(&store->lock);
    if (!ok || !files_path(store, name, path, err))
        return;
    struct buffer label = {0};
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "INSERT INTO unused_files VALUES ('" ADAPTERS_FOLDER "/' || ?)",
                     VALUES(TEXT(name)));
    labels_compose(store->database, run, checkpoint, name, &label);
    if (database_end(store->database))
        adapter_writer_open(writer, path, header, label, err);
    else
        buffer_free(&label);
}

void files_unprotect(struct store *store, const char *name)
{
    pthread_mutex_lock(&store->lock);
    table_remove(&store->files_in_progress, name);
    pthread_mutex_unlock(&store->lock);
    files_sweep(store);
}

/* SQL on a row of `unused_files`: the file's name, and whether a row refers to that. */
#define NAME "substr(unused_files.path, instr(unused_files.path, '/') + 1)"
#define USED_BY(table, column) "EXISTS (SELECT 1 FROM " table " WHERE " column " = " NAME ")"
#define IN_USE                                                                            \
    "(" USED_BY("checkpoints", "file") " OR " USED_BY("samplers", "file") " OR " USED_BY( \
        "entries", "file") " OR " USED_BY("runs", "snapshot") ")"

/* A row of `unused_files`. */
struct candidate {
    char path[2 * STORE_FILE_NAME_SIZE];
    bool in_use; /* another row still refers to the file, or it was written and has been put to use */
};

static bool list_candidates(struct store *store, struct buffer *out, struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_CRASH, err);
    bool in_doubt = database_is_in_doubt(database); /* that commit may refer to a file */
    database_query(database, "SELECT path, " IN_USE ", " NAME " FROM unused_files", NULL);
    for (struct candidate candidate; database_next(database);) {
        database_text(database, candidate.path, sizeof candidate.path);
        candidate.in_use = database_integer(database);
        const char *name = database_text_view(database);
        if (name && !table_get(&store->files_in_progress, name) &&
            !buffer_append(out, &candidate, sizeof candidate, err))
            database_abort(database);
    }
    return database_end(database) && !in_doubt;
}

/* Deletes the file unless it is in use, and returns whether its row can go. */
static bool remove_candidate(const struct store *store, const struct candidate *candidate)
{
    char path[PATH_MAX];
    struct error ignored;
    if (candidate->in_use)
        return true;
    if (!file_path(path, &ignored, "%s/%s", store->directory, candidate->path))
        return false;
    /* Without the sync, a power loss could bring the file back after its row has gone. */
    return unlink(path) == 0 ? file_sync_directory_of(path, &ignored) : errno == ENOENT;
}

void files_sweep(struct store *store)
{
    struct error ignored;
    struct buffer list = {0};
    pthread_mutex_lock(&store->lock);
    size_t count = list_candidates(store, &list, &ignored) ? list.size / sizeof(struct candidate) : 0, done = 0;
    struct candidate *candidates = (struct candidate *)list.data;
    for (size_t i = 0; i < count; i++)
        if (remove_candidate(store, &candidates[i]))
            candidates[done++] = candidates[i];
    if (done > 0) {
        /* A file that was in use above may have lost its last row since. It then stays a candidate. */
        database_begin(store->database, SURVIVES_CRASH, &ignored);
        for (size_t i = 0; i < done; i++)
            database_execute(store->database, "DELETE FROM unused_files WHERE path = ? AND (NOT ? OR " IN_USE ")",
                             VALUES(TEXT(candidates[i].path), INTEGER(candidates[i].in_use)));
        (void)database_end(store->database);
    }
    reserve_fill(store->directory);
    pthread_mutex_unlock(&store->lock);
    buffer_free(&list);
}

static bool list_known(struct database *database, struct arena *arena, struct table *names, struct error *err)
{
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, "SELECT name FROM files WHERE name IS NOT NULL", NULL);
    while (database_next(database)) {
        char *name = arena_new(arena, STORE_FILE_NAME_SIZE, 1, err);
        if (name)
            database_text(database, name, STORE_FILE_NAME_SIZE);
        if (!name || !table_add(names, name, name, err))
            database_abort(database);
    }
    return database_end(database);
}

bool files_list_unknown(const char *directory, struct database *database, struct buffer *names, struct error *err)
{
    char path[PATH_MAX];
    if (!file_path(path, err, "%s/" ADAPTERS_FOLDER, directory))
        return false;
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT || fail_errno(err, "cannot read %s", path);
    struct arena arena = {0};
    struct table known = {0};
    bool ok = !database || list_known(database, &arena, &known, err);
    for (struct dirent *file; ok && (file = readdir(folder));) {
        char name[STORE_FILE_NAME_SIZE] = "";
        if (file->d_name[0] != '.' && !text_ends_with(file->d_name, DRAFT_SUFFIX) &&
            text_copy(name, sizeof name, file->d_name) && !table_get(&known, name))
            ok = buffer_append(names, name, sizeof name, err);
    }
    closedir(folder);
    table_free(&known);
    arena_free(&arena);
    return ok;
}

void files_remove_drafts(struct store *store)
{
    char path[PATH_MAX];
    struct error ignored;
    DIR *folder = files_path(store, "", path, &ignored) ? opendir(path) : NULL;
    if (!folder)
        return;
    for (struct dirent *file; (file = readdir(folder));)
        if (text_ends_with(file->d_name, DRAFT_SUFFIX))
            (void)unlinkat(dirfd(folder), file->d_name, 0);
    closedir(folder);
}
