/* Recovery gathers what the files say into the temporary table `found`, and then merges that into the catalog. All of
 * this happens in a copy of the database, which replaces the original at the end. */
#include "engine/store/recovery.h"

#include "base/file.h"
#include "base/text.h"
#include "engine/store/examination.h"
#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/keys.h"
#include "engine/store/labels.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

struct recovery {
    struct examination examination;
    struct store *store;
    struct database *database;
    FILE *out;
    bool lost_work;
    int changes;
};

static bool execute(struct recovery *recovery, const char *sql, const struct value *values, struct error *err)
{
    database_begin(recovery->database, SURVIVES_CRASH, err);
    database_execute(recovery->database, sql, values);
    return database_end(recovery->database);
}

/* Prints each line that the query gives, as a change that the recovery makes. */
static bool print_changes(struct recovery *recovery, const char *sql, struct error *err)
{
    database_begin(recovery->database, SURVIVES_CRASH, err);
    database_query(recovery->database, sql, NULL);
    for (char line[1024]; database_next(recovery->database); recovery->changes++) {
        database_text(recovery->database, line, sizeof line);
        fprintf(recovery->out, "%s\n", line);
    }
    return database_end(recovery->database);
}

static bool execute_all(struct recovery *recovery, const char *const *statements, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (!execute(recovery, statements[i], NULL, err))
            return false;
    return true;
}

/* Adds a file to `found`. With a NULL label it uses the file's own. A file that is not a checkpoint gets a name here,
 * and a file of format 1, which has no label, gets an owner and a run too. */
static bool add_found(struct recovery *recovery, const char *name, const char *label, struct error *err)
{
    char path[PATH_MAX];
    struct adapter_reader reader = {0};
    if (!files_path(recovery->store, name, path, err) || !adapter_reader_open(&reader, path, err)) {
        fprintf(recovery->out, "left out: %s\n", err->message);
        adapter_reader_close(&reader);
        return true;
    }
    const struct adapter_header *header = &reader.header;
    enum checkpoint_kind kind = header->arrays > 1 ? CHECKPOINT_STATE : CHECKPOINT_SAMPLER;
    char made_up_name[NAME_SIZE];
    text_format(made_up_name, sizeof made_up_name, "/%s/recovered-%.8s", checkpoint_folders[kind], name);
#define SAYS(key) "json_extract(?2, '$." key "')"
    /* clang-format off */
    bool ok = execute(recovery,
        "INSERT OR IGNORE INTO found SELECT coalesce(" SAYS("path") ", 'tinker://' || run || ?3), ?1, ?2,"
        "  iif(" SAYS("path") " IS NULL, ?4, " SAYS("kind") "), run, coalesce(" SAYS("created") ", ?5),"
        "  coalesce(" SAYS("commit") ", 0), iif(?6 AND " SAYS("path") " IS NOT NULL, ?7, 0),"
        "  ?8, ?9, ?10, ?11, ?12, ?13, ?14"
        " FROM (SELECT coalesce(" SAYS("run") ", lower(hex(randomblob(12))) || ':recovered:0') AS run)"
        " WHERE ?2 IS NOT NULL OR ?1 NOT IN (SELECT file FROM found)",
        VALUES(TEXT(name), TEXT(label ? label : reader.label), TEXT(made_up_name), INTEGER(kind), INTEGER(time(NULL)),
               INTEGER(!label), INTEGER(LABEL_IN_FILE), INTEGER(reader.size), INTEGER(header->fingerprint),
               INTEGER(header->lora.rank), INTEGER(header->lora.train_attention), INTEGER(header->lora.train_mlp),
               INTEGER(header->lora.train_unembed), INTEGER(header->lora.optimizer)),
        err);
    /* clang-format on */
    adapter_reader_close(&reader);
    return ok;
}

static bool find_unknown_files(struct recovery *recovery, struct error *err)
{
    struct buffer names = {0};
    bool ok = files_list_unknown(recovery->store->directory, recovery->database, &names, err);
    for (size_t at = 0; ok && at < names.size; at += STORE_FILE_NAME_SIZE)
        ok = add_found(recovery, (const char *)names.data + at, NULL, err);
    buffer_free(&names);
    return ok;
}

/* Adds the file that a label names. `source` says where the label is from. */
static bool add_labelled(struct recovery *recovery, const char *label, const char *source, struct error *err)
{
    char file[STORE_FILE_NAME_SIZE] = "";
    database_begin(recovery->database, SURVIVES_CRASH, err);
    database_query(recovery->database, "SELECT json_extract(?1, '$.file') WHERE json_valid(?1)", VALUES(TEXT(label)));
    if (database_next(recovery->database))
        database_text(recovery->database, file, sizeof file);
    if (!database_end(recovery->database))
        return false;
    if (file[0] && !strchr(file, '/'))
        return add_found(recovery, file, label, err);
    fprintf(recovery->out, "left out: %s is damaged\n", source);
    return true;
}

static bool find_salvaged_labels(struct recovery *recovery, struct error *err)
{
    const struct buffer *labels = &recovery->examination.salvaged_labels;
    for (size_t at = 0; at < labels->size; at += strlen((const char *)labels->data + at) + 1)
        if (!add_labelled(recovery, (const char *)labels->data + at, "a row of " DATABASE_FILE, err))
            return false;
    return true;
}

/* The checkpoint gets a new number and a new label, so the old label is left for a sweep, unless it is still in use. */
static bool read_separate_label(struct recovery *recovery, const char *name, struct error *err)
{
    char path[PATH_MAX];
    struct buffer label = {0};
    bool ok =
        file_path(path, err, "%s/" LABELS_FOLDER "/%s", recovery->store->directory, name) &&
        file_read(path, &label, err) && add_labelled(recovery, (const char *)label.data, path, err) &&
        execute(recovery,
                "REPLACE INTO unused_files SELECT '" LABELS_FOLDER "/' || ?1"
                " WHERE EXISTS (SELECT 1 FROM found WHERE file = iif(json_valid(?2), json_extract(?2, '$.file'), NULL))"
                " AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE number = ?1 + 0)",
                VALUES(TEXT(name), TEXT((const char *)label.data)), err);
    buffer_free(&label);
    return ok;
}

static bool find_separate_labels(struct recovery *recovery, struct error *err)
{
    char path[PATH_MAX];
    if (!file_path(path, err, "%s/" LABELS_FOLDER, recovery->store->directory))
        return false;
    DIR *folder = opendir(path);
    if (!folder)
        return !file_exists(path) || fail_errno(err, "cannot read %s", path);
    bool ok = true;
    for (struct dirent *file; ok && (file = readdir(folder));)
        ok = !text_ends_with(file->d_name, ".json") || read_separate_label(recovery, file->d_name, err);
    closedir(folder);
    return ok;
}

/* Stops the run for good, and makes a checkpoint of its snapshot. */
static bool hold_back(struct recovery *recovery, const struct run_record *run, const char *reason, struct error *err)
{
    struct database *database = recovery->database;
    char file[STORE_FILE_NAME_SIZE] = "", path[PATH_MAX];
    struct buffer label = {0};
    database_begin(database, SURVIVES_CRASH, err);
    database_execute(database, "UPDATE runs SET held_back = ? WHERE number = ?",
                     VALUES(TEXT(reason), INTEGER(run->number)));
    database_query(database, "SELECT snapshot FROM runs WHERE number = ?", VALUES(INTEGER(run->number)));
    if (database_next(database))
        database_text(database, file, sizeof file);
    labels_compose(database, run, NULL, file, &label);
    bool ok = database_end(database) && buffer_terminate(&label, err) && files_path(recovery->store, file, path, err) &&
              (!file[0] || !file_exists(path) || add_found(recovery, file, (const char *)label.data, err));
    buffer_free(&label);
    fprintf(recovery->out, "held back: the run %s of %s, because %s\n", run->id, run->tenant, reason);
    recovery->changes++;
    return ok;
}

static bool hold_back_runs(struct recovery *recovery, struct error *err)
{
    struct buffer list = {0};
    bool ok = examination_list_runs(&recovery->examination, &list, err);
    const struct run_record *runs = (const struct run_record *)list.data;
    for (size_t i = 0; ok && i < list.size / sizeof *runs; i++) {
        bool damaged;
        if (recovery->lost_work)
            ok = hold_back(recovery, &runs[i], DATABASE_FILE " has lost work, and its journal may lack requests", err);
        else
            ok = examination_read_journal(&recovery->examination, runs[i].number, &damaged, err) &&
                 (!damaged || hold_back(recovery, &runs[i], "its journal in " DATABASE_FILE " is damaged", err));
    }
    buffer_free(&list);
    return ok;
}

/* Drops what refers to files that are gone, since it was deleted or replaced in the part that was lost. */
static bool drop_deleted(struct recovery *recovery, struct error *err)
{
    static const char *const statements[] = {
        "DELETE FROM checkpoints WHERE file NOT IN present",
        "DELETE FROM samplers WHERE file IS NOT NULL AND file NOT IN present",
        "UPDATE entries SET file = NULL WHERE file NOT IN present",
        "UPDATE runs SET snapshot = NULL WHERE snapshot NOT IN present",
        ("UPDATE runs SET checksum = " RUN_CHECKSUM " WHERE ended IS NULL"),
        /* Last, since the statements above add to it. A sweep must not delete a file that is put back later. */
        "DELETE FROM unused_files",
    };
    struct buffer names = {0};
    bool ok = execute(recovery, "CREATE TEMP TABLE present (file TEXT PRIMARY KEY)", NULL, err) &&
              files_list_unknown(recovery->store->directory, NULL, &names, err);
    for (size_t at = 0; ok && at < names.size; at += STORE_FILE_NAME_SIZE)
        ok = execute(recovery, "INSERT INTO present VALUES (?)", VALUES(TEXT((const char *)names.data + at)), err);
    buffer_free(&names);
    return ok &&
           print_changes(recovery,
                         "SELECT 'dropped: ' || path || ', whose file is gone' FROM checkpoints"
                         " WHERE file NOT IN present",
                         err) &&
           execute_all(recovery, statements, COUNT_OF(statements), err);
}

/* Undoes everything in the database that the lost work might have contradicted. */
static bool distrust_database(struct recovery *recovery, struct error *err)
{
    static const char *const statements[] = {
        "UPDATE history SET id = lower(hex(randomblob(8))), commits = 0",
        /* An owner may since have withdrawn a checkpoint, or given it longer to live. */
        "UPDATE checkpoints SET public = 0, expires = NULL",
        /* Lost numbers must not be used again, or a client could poll for one and get another request's result. */
        "DELETE FROM sqlite_sequence",
        "INSERT INTO sqlite_sequence VALUES ('entries', strftime('%s') * 1000000)",
        "INSERT INTO sqlite_sequence VALUES ('checkpoints', strftime('%s') * 1000000)",
    };
    fprintf(recovery->out, "%s\nevery checkpoint is now private, and has no time to live\n",
            recovery->examination.finding.message);
    recovery->changes++;
    return execute_all(recovery, statements, COUNT_OF(statements), err) && drop_deleted(recovery, err);
}

static bool merge_found(struct recovery *recovery, struct error *err)
{
#define OF_LABEL(key) "json_extract(text, '$." key "')"
#define RENAMED "SET path = path || '-' || substr(file, 1, 8), label = 0"
    /* clang-format off */
    static const char *const statements[] = {
        "DELETE FROM found WHERE (path, file) IN (SELECT path, file FROM checkpoints)",
        /* Where several files claim one name, the newest keeps it. */
        "UPDATE checkpoints " RENAMED
        " WHERE EXISTS (SELECT 1 FROM found WHERE found.path = checkpoints.path AND found.created >= checkpoints.created)",
        /* A file that an earlier recovery has renamed is there already under that name, by its separate label. */
        "UPDATE OR REPLACE found " RENAMED " WHERE path IN (SELECT path FROM checkpoints) OR EXISTS (SELECT 1 FROM found AS other"
        " WHERE other.path = found.path AND (other.created, other.commits, other.file) > (found.created, found.commits, found.file))",

        "INSERT OR IGNORE INTO runs (id, tenant, created, ended, metadata, base_model, fingerprint, rank,"
        "  train_attention, train_mlp, train_unembed, optimizer, seed, token_budget)"
        " SELECT run, coalesce(" OF_LABEL("owner") ", '" ADMIN_TENANT "'), created, created, " OF_LABEL("run_metadata") ","
        "  coalesce(" OF_LABEL("base_model") ", '" UNKNOWN_BASE_MODEL "'), fingerprint, rank, attention, mlp, unembed,"
        "  optimizer, coalesce(" OF_LABEL("seed") ", 0), coalesce(" OF_LABEL("token_budget") ", 0)"
        " FROM found ORDER BY created, commits",
        "INSERT INTO checkpoints (path, run, kind, file, size, created, metadata, recipients, label)"
        " SELECT path, (SELECT number FROM runs WHERE id = found.run), kind, file, size, created,"
        "  " OF_LABEL("metadata") ", " OF_LABEL("recipients") ", label FROM found ORDER BY created, commits",
    };
    /* clang-format on */
    return execute_all(recovery, statements, COUNT_OF(statements), err) &&
           print_changes(recovery,
                         "SELECT 'recovered: ' || path || ' of ' || tenant FROM found JOIN runs ON id = run"
                         " ORDER BY found.created, commits",
                         err);
}

static bool keep_old_database(struct recovery *recovery, struct error *err)
{
    char folder[PATH_MAX];
    if (!file_path(folder, err, "%s/before-recovery-XXXXXX", recovery->store->directory) ||
        !(mkdtemp(folder) || fail_errno(err, "cannot create %s", folder)))
        return false;
    if (!examination_copy_original(&recovery->examination, folder, err) || !file_sync_directory_of(folder, err)) {
        file_remove_tree(folder);
        return false;
    }
    if (rmdir(folder) != 0)
        fprintf(recovery->out, "the old database is in %s\n", folder);
    return true;
}

/* Makes it safe to remove the old database's log. A whole database takes the log's content in. Any other is disowned by
 * the file `commits`, so that the directory stays refused until a recovery has finished. */
static bool retire_old_log(struct recovery *recovery, const char *path, struct error *err)
{
    struct store *store = recovery->store;
    if (recovery->lost_work)
        return history_start(&store->history, store->directory, store->database, err);
    struct database *old = database_open(path, path, err);
    bool ok = old && database_empty_log(old, err);
    database_close(old);
    return ok;
}

/* One rename puts the copy in place, so a recovery that is interrupted can be run again. */
static bool replace_database(struct recovery *recovery, struct error *err)
{
    struct store *store = recovery->store;
    char copy[PATH_MAX], path[PATH_MAX], log[PATH_MAX];
    if (!file_path(copy, err, "%s/" DATABASE_FILE, recovery->examination.folder) ||
        !file_path(path, err, "%s/" DATABASE_FILE, store->directory) ||
        !file_path(log, err, "%s/" DATABASE_LOG_FILE, store->directory) || !database_empty_log(store->database, err) ||
        !keep_old_database(recovery, err) || !retire_old_log(recovery, path, err))
        return false;
    database_close(store->database);
    store->database = NULL;
    if (!(unlink(log) == 0 || errno == ENOENT || fail_errno(err, "cannot remove %s", log)) ||
        !file_sync_directory_of(log, err) || !(rename(copy, path) == 0 || fail_errno(err, "cannot rename %s", copy)) ||
        !file_sync_directory_of(path, err))
        return false;
    fprintf(recovery->out, "done: start the server again\n");
    return true;
}

static bool recover(struct recovery *recovery, struct error *err)
{
    recovery->store = recovery->examination.store;
    recovery->database = recovery->store->database;
    recovery->lost_work = recovery->examination.condition != CONDITION_WHOLE;
    recovery->store->lock_file = store_lock(recovery->store->directory, STORE_SERVER_LOCK, err);
    if (recovery->store->lock_file < 0 ||
        !execute(
            recovery,
            "CREATE TEMP TABLE found (path, file, text, kind, run, created, commits, label, size, fingerprint, rank,"
            "  attention, mlp, unembed, optimizer, UNIQUE (file, path))",
            NULL, err) ||
        !execute(recovery, "CREATE INDEX found_by_path ON found (path)", NULL, err) ||
        (recovery->lost_work && !(distrust_database(recovery, err) && find_separate_labels(recovery, err))) ||
        !find_salvaged_labels(recovery, err) || !find_unknown_files(recovery, err) || !hold_back_runs(recovery, err) ||
        !merge_found(recovery, err))
        return false;
    if (recovery->changes > 0)
        return replace_database(recovery, err);
    fprintf(recovery->out, "there is nothing to recover\n");
    return true;
}

bool recovery_run(const char *directory, FILE *out, struct error *err)
{
    struct recovery recovery = {.out = out};
    bool ok = examination_open(&recovery.examination, directory, directory, err) && recover(&recovery, err);
    examination_close(&recovery.examination);
    return ok;
}
