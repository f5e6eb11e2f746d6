#include "engine/store/examination.h"

#include "base/file.h"
#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/journal.h"
#include "engine/store/labels.h"

#include <stdlib.h>
#include <unistd.h>

static bool has_file(const char *directory, const char *name)
{
    char path[PATH_MAX];
    struct error ignored;
    return file_path(path, &ignored, "%s/%s", directory, name) && file_exists(path);
}

static bool check_is_idle_state_directory(const char *directory, struct error *err)
{
    if (!has_file(directory, DATABASE_FILE) && !has_file(directory, ADAPTERS_FOLDER))
        return fail(err, ERROR_USER, "there is no state directory at %s: give its path with --state-dir", directory);
    static const char *const locks[] = {STORE_SERVER_LOCK, STORE_LAUNCH_LOCK};
    for (size_t i = 0; i < COUNT_OF(locks); i++)
        if (has_file(directory, locks[i]) && !store_lock_is_free(directory, locks[i], STORE_LOCK_WAIT_SECONDS))
            return fail(err, ERROR_USER, "the state directory %s is in use by another tinkerd: stop it first",
                        directory);
    return true;
}

static bool copy_if_present(const char *name, const char *from, const char *to, struct error *err)
{
    char source[PATH_MAX], target[PATH_MAX];
    struct mapping content;
    if (!file_path(source, err, "%s/%s", from, name) || !file_path(target, err, "%s/%s", to, name))
        return false;
    if (!file_map(source, &content, err))
        return err->kind == ERROR_NOT_FOUND;
    bool ok = file_write_bytes(target, content.data, content.size, 0600, err);
    file_unmap(&content);
    return ok;
}

bool examination_copy_original(const struct examination *examination, const char *folder, struct error *err)
{
    const char *directory = examination->store->directory;
    return copy_if_present(DATABASE_FILE, directory, folder, err) &&
           copy_if_present(DATABASE_LOG_FILE, directory, folder, err);
}

static bool make_folder(struct examination *examination, const char *scratch, struct error *err)
{
    if (file_path(examination->folder, err, "%s/tinkerd-copy-XXXXXX", scratch) &&
        (mkdtemp(examination->folder) || fail_errno(err, "cannot create a folder in %s", scratch)))
        return true;
    examination->folder[0] = '\0';
    return false;
}

bool examination_open(struct examination *examination, const char *directory, const char *scratch, struct error *err)
{
    char path[PATH_MAX];
    *examination = (struct examination){store_create(directory, err)};
    struct store *store = examination->store;
    if (!store || !check_is_idle_state_directory(directory, err) || !make_folder(examination, scratch, err) ||
        !examination_copy_original(examination, examination->folder, err) ||
        !file_path(path, err, "%s/" DATABASE_FILE, examination->folder))
        return false;
    examination->condition = history_open_database(directory, path, &store->database, err);
    examination->finding = *err;
    if (examination->condition == CONDITION_UNUSABLE) {
        if (store->database)
            labels_salvage(store->database, &examination->salvaged_labels);
        database_close(store->database);
        file_remove_tree(examination->folder);
        store->database = file_make_directory(examination->folder, 0700, err) ? database_open(path, path, err) : NULL;
    }
    return examination->condition != CONDITION_UNKNOWN && store->database &&
           database_migrate(store->database, schema_migrations, schema_format, err);
}

void examination_close(struct examination *examination)
{
    store_close(examination->store);
    buffer_free(&examination->salvaged_labels);
    if (examination->folder[0])
        file_remove_tree(examination->folder);
}

bool examination_list_runs(struct examination *examination, struct buffer *runs, struct error *err)
{
    struct database *database = examination->store->database;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, "SELECT " RUN_COLUMNS " FROM runs WHERE ended IS NULL AND held_back IS NULL", NULL);
    for (struct run_record run; database_next(database);) {
        read_run(database, &run);
        if (!buffer_append(runs, &run, sizeof run, err))
            database_abort(database);
    }
    return database_end(database);
}

bool examination_read_journal(struct examination *examination, int64_t run, bool *damaged, struct error *err)
{
    struct snapshot_record snapshot;
    *damaged = !journal_read_snapshot(examination->store, run, &snapshot, err);
    if (*damaged)
        return err->kind == ERROR_USER;
    struct journal_entry entry = {snapshot.entry};
    do {
        if (!journal_next(examination->store, run, entry.number, SIZE_MAX, &entry, err))
            return false;
        buffer_free(&entry.request);
        *damaged = entry.state == ENTRY_DAMAGED && !journal_fail_damaged(examination->store, entry.number, err);
    } while (entry.number && !*damaged);
    return true;
}
