#include "engine/store/check.h"

#include "base/text.h"
#include "engine/store/examination.h"
#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/journal.h"
#include "engine/store/keys.h"

struct check {
    struct examination examination;
    FILE *out;
    size_t runs, files, problems;
};

static void report(struct check *check, const struct error *problem)
{
    fprintf(check->out, "problem: %s\n", problem->message);
    check->problems++;
}

static bool check_journals(struct check *check, struct error *err)
{
    struct buffer list = {0};
    bool ok = examination_list_runs(&check->examination, &list, err);
    const struct run_record *runs = (const struct run_record *)list.data;
    for (; ok && check->runs < list.size / sizeof *runs; check->runs++) {
        bool damaged;
        ok = examination_read_journal(&check->examination, runs[check->runs].number, &damaged, err);
        if (ok && damaged) {
            error_wrap(err, "the run %s cannot be restored", runs[check->runs].id);
            report(check, err);
        }
    }
    buffer_free(&list);
    return ok;
}

/* Gives the first entry after `*entry` that has a result, and its tenant, or 0. */
static bool next_result(struct database *database, int64_t *entry, char tenant[TENANT_NAME_SIZE], struct error *err)
{
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database,
        "SELECT entry, tenant FROM results JOIN entries ON entries.number = entry JOIN runs ON runs.number = "
        "run WHERE entry > ? ORDER BY entry LIMIT 1",
        VALUES(INTEGER(*entry)));
    *entry = database_next(database) ? database_integer(database) : 0;
    if (*entry)
        database_text(database, tenant, TENANT_NAME_SIZE);
    return database_end(database);
}

static bool check_results(struct check *check, struct error *err)
{
    struct store *store = check->examination.store;
    char tenant[TENANT_NAME_SIZE], run[ID_SIZE];
    for (int64_t entry = 0; next_result(store->database, &entry, tenant, err);) {
        if (!entry)
            return true;
        bool pending;
        struct buffer result;
        if (!journal_read_result(store, tenant, entry, run, &pending, &result, err))
            report(check, err);
        buffer_free(&result);
    }
    return false;
}

static void check_file(struct check *check, const char *name, const char *purpose)
{
    char path[PATH_MAX];
    struct error problem;
    struct adapter_reader reader = {0};
    if (!files_path(check->examination.store, name, path, &problem) || !adapter_reader_open(&reader, path, &problem) ||
        !adapter_reader_verify(&reader, &problem)) {
        error_wrap(&problem, "%s", purpose);
        report(check, &problem);
    }
    adapter_reader_close(&reader);
    check->files++;
}

static bool check_known_files(struct check *check, struct error *err)
{
    struct database *database = check->examination.store->database;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database,
                   "SELECT file, substr(group_concat(purpose, ', '), 1, 500) FROM ("
                   "  SELECT file, 'the checkpoint ' || path AS purpose FROM checkpoints"
                   "  UNION ALL SELECT snapshot, 'the snapshot of the run ' || id FROM runs"
                   "  UNION ALL SELECT file, 'the sampler ' || id FROM samplers"
                   "  UNION ALL SELECT file, 'a checkpoint that a run has loaded' FROM entries"
                   ") WHERE file IS NOT NULL GROUP BY file",
                   NULL);
    while (database_next(database)) {
        char name[STORE_FILE_NAME_SIZE], purpose[512];
        database_text(database, name, sizeof name);
        database_text(database, purpose, sizeof purpose);
        check_file(check, name, purpose);
    }
    return database_end(database);
}

static bool check_unknown_files(struct check *check, struct error *err)
{
    struct store *store = check->examination.store;
    struct buffer names = {0};
    bool ok = files_list_unknown(store->directory, store->database, &names, err);
    for (size_t at = 0; ok && at < names.size; at += STORE_FILE_NAME_SIZE)
        check_file(check, (const char *)names.data + at, "a file that the database does not name");
    if (ok && names.size > 0)
        fprintf(check->out,
                "note: the database does not name %zu file(s), which `tinkerd recover` makes checkpoints of\n",
                names.size / STORE_FILE_NAME_SIZE);
    buffer_free(&names);
    return ok;
}

static void check_keys(struct check *check)
{
    struct buffer keys = {0};
    struct error problem;
    char admin_key[STORE_KEY_SIZE];
    if (!keys_read(check->examination.store->directory, &keys, &problem))
        report(check, &problem);
    if (!keys_read_admin(check->examination.store->directory, admin_key, &problem) && problem.kind != ERROR_NOT_FOUND)
        report(check, &problem);
    buffer_free(&keys);
}

bool check_state_directory(const char *directory, const char *scratch, FILE *out, struct error *err)
{
    struct check check = {.out = out};
    bool ok = examination_open(&check.examination, directory, scratch, err);
    if (ok && check.examination.condition != CONDITION_WHOLE)
        report(&check, &check.examination.finding);
    ok = ok && check_journals(&check, err);
    bool can_recover = check.problems > 0; /* a recovery does nothing about the problems that are found from here on */
    ok = ok && check_results(&check, err) && check_known_files(&check, err) && check_unknown_files(&check, err);
    if (ok) {
        check_keys(&check);
        fprintf(out, "checked the database, %zu journal(s) and %zu file(s): %zu problem(s)\n", check.runs, check.files,
                check.problems);
    }
    examination_close(&check.examination);
    return ok && (check.problems == 0 ||
                  fail(err, ERROR_USER, "%s is damaged: put back what you have a backup of%s", directory,
                       can_recover ? ", and run `tinkerd recover` to save the rest"
                                   : ". Whatever is not named above still works"));
}
