#include "engine/store/unstored.h"

#include "base/file.h"
#include "base/text.h"
#include "engine/store/internal.h"
#include "engine/store/journal.h"
#include "engine/store/reserve.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const suffixes[UNSTORED_KINDS] = {".gradient", ".step"};

static bool marker_path(const struct store *store, int64_t run, int64_t after, enum unstored_kind kind,
                        char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/" UNSTORED_FOLDER "/%" PRId64 "-%" PRId64 "%s", store->directory, run, after,
                     suffixes[kind]);
}

static void forget(struct store *store, int64_t run, struct unstored *unstored, enum unstored_kind kind)
{
    char path[PATH_MAX];
    struct error ignored;
    if (unstored->marked_after[kind] && marker_path(store, run, unstored->marked_after[kind], kind, path, &ignored))
        (void)unlink(path);
    unstored->happened[kind] = false;
    unstored->marked_after[kind] = 0;
}

static bool create_marker(struct store *store, const char *path, struct error *err)
{
    int file;
    while ((file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600)) < 0) {
        error_set_errno(err, "cannot create %s", path);
        if (!reserve_release(store->directory))
            return false;
    }
    close(file);
    struct error ignored; /* the marker still survives anything but a power loss */
    (void)file_sync_directory_of(path, &ignored);
    return true;
}

void unstored_add(struct unstored *unstored, enum unstored_kind kind)
{
    unstored->happened[kind] = true;
    /* A gradient that is lost after a lost optim_step belongs to the next step, which then fails in any case. */
    if (kind == UNSTORED_GRADIENT)
        unstored->happened[UNSTORED_STEP] = false;
}

bool unstored_save(struct store *store, int64_t run, struct unstored *unstored, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    database_query(store->database, "SELECT last_entry FROM runs WHERE number = ?", VALUES(INTEGER(run)));
    int64_t after = database_next(store->database) ? database_integer(store->database) : 0;
    if (!database_end(store->database))
        return false;
    for (enum unstored_kind kind = 0; kind < UNSTORED_KINDS; kind++) {
        char path[PATH_MAX];
        if (!unstored->happened[kind])
            forget(store, run, unstored, kind);
        else if (marker_path(store, run, after, kind, path, err) && create_marker(store, path, err))
            unstored->marked_after[kind] = after;
        else
            return false;
    }
    return true;
}

void unstored_clear(struct store *store, int64_t run, struct unstored *unstored)
{
    for (enum unstored_kind kind = 0; kind < UNSTORED_KINDS; kind++)
        forget(store, run, unstored, kind);
}

/* Gives the run's id, or leaves it empty if the marker is out of date because the journal has its entry. */
static bool find_marked_run(struct store *store, int64_t run, int64_t after, enum unstored_kind kind, char id[ID_SIZE],
                            struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    database_query(
        store->database,
        "SELECT id FROM runs WHERE number = ?1 AND ended IS NULL AND ?2 BETWEEN snapshot_entry AND last_entry"
        " AND NOT EXISTS (SELECT 1 FROM entries WHERE run = ?1 AND number > ?2 AND state = ?3)",
        VALUES(INTEGER(run), INTEGER(after), INTEGER(entry_state_of_unstored(kind))));
    if (database_next(store->database))
        database_text(store->database, id, ID_SIZE);
    return database_end(store->database);
}

bool unstored_load(struct store *store, struct unstored *(*find)(void *context, const char *run), void *context,
                   struct error *err)
{
    char path[PATH_MAX];
    if (!file_path(path, err, "%s/" UNSTORED_FOLDER, store->directory))
        return false;
    DIR *folder = opendir(path);
    if (!folder)
        return fail_errno(err, "cannot read %s", path);
    bool ok = true;
    for (struct dirent *file; ok && (file = readdir(folder));) {
        char *rest, id[ID_SIZE] = "";
        int64_t run = strtoll(file->d_name, &rest, 10), after = *rest == '-' ? strtoll(rest + 1, &rest, 10) : 0;
        enum unstored_kind kind = text_equal(rest, suffixes[UNSTORED_STEP]) ? UNSTORED_STEP : UNSTORED_GRADIENT;
        if (!text_equal(rest, suffixes[kind]))
            continue;
        ok = find_marked_run(store, run, after, kind, id, err);
        struct unstored *unstored = ok && id[0] ? find(context, id) : NULL;
        if (unstored) {
            unstored->happened[kind] = true;
            unstored->marked_after[kind] = after;
        } else if (ok) {
            (void)unlinkat(dirfd(folder), file->d_name, 0);
        }
    }
    closedir(folder);
    return ok;
}
