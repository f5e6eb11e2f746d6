/* The column `folded` holds `replica_usage.reduced` of struct journal_entry. */
#include "engine/store/journal.h"

#include "engine/store/internal.h"

#include <inttypes.h>
#include <time.h>

#define REMEMBERED_SEQ_IDS 256 /* kept after their results are delivered; a repeat of an older one fails */

bool journal_find(struct store *store, int64_t run, int64_t seq_id, int64_t *entry, int64_t *highest_seq_id,
                  struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database,
                   "SELECT (SELECT min(number) FROM entries WHERE run = ?1 AND seq_id IS nullif(?2, 0)), (SELECT "
                   "max(seq_id) FROM entries WHERE run = ?1)",
                   VALUES(INTEGER(run), INTEGER(seq_id)));
    if (database_next(database)) {
        *entry = database_integer(database);
        *highest_seq_id = database_integer(database);
    }
    return database_end(database);
}

void seal_entry(struct database *database, int64_t entry)
{
    database_execute(database, "UPDATE entries SET checksum = " ENTRY_CHECKSUM " WHERE number = ?",
                     VALUES(INTEGER(entry)));
}

static int64_t extend_chain(struct database *database, int64_t run, int64_t seq_id, enum entry_state state,
                            int64_t request_checksum)
{
    int64_t entry = database_execute(
        database,
        "INSERT INTO entries (run, seq_id, created, state, request_checksum, previous) "
        "VALUES (?1, nullif(?2, 0), ?3, ?4, ?5, (SELECT last_entry FROM runs WHERE number = ?1))",
        VALUES(INTEGER(run), INTEGER(seq_id), INTEGER(time(NULL)), INTEGER(state), INTEGER(request_checksum)));
    seal_entry(database, entry);
    database_execute(database, "UPDATE runs SET last_entry = ?, last_request = ? WHERE number = ?",
                     VALUES(INTEGER(entry), INTEGER(time(NULL)), INTEGER(run)));
    return entry;
}

int64_t insert_entry(struct database *database, int64_t run, int64_t seq_id, const struct blob *request)
{
    int64_t entry = extend_chain(database, run, seq_id, ENTRY_PENDING, request->checksum);
    database_execute(database, "INSERT INTO requests " BLOB_COLUMNS, BLOB_VALUES(entry, request));
    return entry;
}

bool journal_append(struct store *store, int64_t run, int64_t seq_id, const struct buffer *request,
                    struct unstored *unstored, int64_t *entry, struct error *err)
{
    struct blob blob;
    bool ok = blobs_prepare(store, request, &blob, err);
    if (ok) {
        database_begin(store->database, SURVIVES_POWER_LOSS, err);
        for (enum unstored_kind kind = 0; kind < UNSTORED_KINDS; kind++)
            if (unstored->happened[kind])
                extend_chain(store->database, run, 0, entry_state_of_unstored(kind), 0);
        *entry = insert_entry(store->database, run, seq_id, &blob);
        ok = database_end(store->database);
    }
    if (ok)
        unstored_clear(store, run, unstored);
    else
        blobs_discard(store, &blob);
    return ok;
}

#define SELECT_ENTRIES \
    "SELECT number, state, replicas, folded, file, checksum IS " ENTRY_CHECKSUM ", previous FROM entries "

/* Reads a row of SELECT_ENTRIES, and returns the number of the entry before it. */
static int64_t read_entry(struct database *database, struct journal_entry *out)
{
    out->number = database_integer(database);
    out->state = (enum entry_state)database_integer(database);
    out->replica_usage.replicas = (int)database_integer(database);
    out->replica_usage.reduced = database_integer(database);
    database_text(database, out->file, sizeof out->file);
    if (!database_integer(database))
        out->state = ENTRY_DAMAGED;
    return database_integer(database);
}

/* Reads a blob's checksum, size, file name and bytes from the columns of a row. */
static void read_blob(struct database *database, struct blob *out)
{
    out->checksum = database_integer(database);
    out->size = database_integer(database);
    database_text(database, out->file, sizeof out->file);
    database_blob(database, &out->bytes);
}

/* Reads the entry's request unless it is too large, and ends the transaction. */
static bool end_with_request(struct store *store, size_t max_size, struct journal_entry *entry, struct error *err)
{
    struct database *database = store->database;
    struct blob blob = {0};
    /* SQLite knows the length of a value without reading it. */
    database_query(database,
                   "SELECT request_checksum, " BLOB_SIZE ", file_name, CASE WHEN length(bytes) <= ?2 THEN bytes END "
                   "FROM entries JOIN requests ON entry = number WHERE number = ?1",
                   VALUES(INTEGER(entry->number), INTEGER((int64_t)MIN(max_size, INT64_MAX))));
    if (database_next(database))
        read_blob(database, &blob);
    entry->unread_size = (size_t)blob.size > max_size ? (size_t)blob.size : 0;
    bool intact = true;
    bool ok = database_end(database) && (entry->unread_size > 0 || blobs_complete(store, &blob, &intact, err));
    if (!ok || entry->unread_size > 0)
        buffer_free(&blob.bytes);
    entry->request = blob.bytes;
    if (ok && !intact)
        entry->state = ENTRY_DAMAGED;
    return ok;
}

bool journal_next(struct store *store, int64_t run, int64_t after, size_t max_size, struct journal_entry *out,
                  struct error *err)
{
    struct database *database = store->database;
    *out = (struct journal_entry){.state = ENTRY_NO_OP};
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, SELECT_ENTRIES "WHERE run = ? AND number > ? ORDER BY number",
                   VALUES(INTEGER(run), INTEGER(after)));
    for (; out->state == ENTRY_NO_OP && database_next(database); after = out->number)
        if (read_entry(database, out) != after)
            out->state = ENTRY_DAMAGED;
    if (out->state == ENTRY_PENDING || out->state == ENTRY_APPLIED)
        return end_with_request(store, max_size, out, err);
    if (out->state == ENTRY_NO_OP) {
        database_query(database, "SELECT max(last_entry, 1) FROM runs WHERE number = ? AND last_entry != ?",
                       VALUES(INTEGER(run), INTEGER(after)));
        *out = database_next(database) ? (struct journal_entry){database_integer(database), ENTRY_DAMAGED}
                                       : (struct journal_entry){0};
    }
    return database_end(database);
}

bool journal_next_pending(struct store *store, int64_t run, int64_t after, size_t max_size, struct journal_entry *out,
                          struct error *err)
{
    struct database *database = store->database;
    *out = (struct journal_entry){0};
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database,
                   SELECT_ENTRIES "WHERE run = ?1 AND number > max(?2, (SELECT snapshot_entry FROM runs WHERE number = "
                                  "?1)) AND state = ?3 ORDER BY number LIMIT 1",
                   VALUES(INTEGER(run), INTEGER(after), INTEGER(ENTRY_PENDING)));
    if (!database_next(database))
        return database_end(database);
    read_entry(database, out);
    return end_with_request(store, max_size, out, err);
}

bool journal_read_request(struct store *store, struct journal_entry *entry, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    return end_with_request(store, SIZE_MAX, entry, err);
}

#define HELD_BACK "The run is held back. Its checkpoints are not affected, so resume from one of those"

bool journal_fail_damaged(const struct store *store, int64_t entry, struct error *err)
{
    return fail(err, ERROR_SERVER,
                "its journal in %s/" DATABASE_FILE " is damaged: at entry %" PRId64 ", a request is missing or does "
                "not match its checksum (a large one is a file in " BLOBS_FOLDER "/). " HELD_BACK,
                store->directory, entry);
}

static bool commit_answer(struct database *database, int64_t entry, const struct journal_answer *answer,
                          const struct blob *result, struct error *err)
{
    bool keeps_request = answer->state == ENTRY_APPLIED || answer->state == ENTRY_DAMAGED;
    database_begin(database, SURVIVES_POWER_LOSS, err);
    database_execute(database,
                     "UPDATE entries SET state = ?, replicas = ?, folded = ?, file = iif(?, file, NULL), "
                     "result_checksum = ? WHERE number = ?",
                     VALUES(INTEGER(answer->state), INTEGER(answer->replica_usage.replicas),
                            INTEGER(answer->replica_usage.reduced), INTEGER(keeps_request), INTEGER(result->checksum),
                            INTEGER(entry)));
    seal_entry(database, entry);
    if (!keeps_request)
        database_execute(database, "DELETE FROM requests WHERE entry = ?", VALUES(INTEGER(entry)));
    database_execute(database, "REPLACE INTO results " BLOB_COLUMNS, BLOB_VALUES(entry, result));
    if (answer->checkpoint)
        insert_checkpoint(database, answer->checkpoint);
    if (answer->sampler)
        insert_sampler(database, answer->sampler);
    return database_end(database);
}

bool journal_store_answer(struct store *store, int64_t entry, const struct journal_answer *answer, struct error *err)
{
    struct blob result;
    if (blobs_prepare(store, &answer->result, &result, err) &&
        commit_answer(store->database, entry, answer, &result, err))
        return true;
    blobs_discard(store, &result);
    return false;
}

bool journal_read_result(struct store *store, const char *tenant, int64_t entry, char run[ID_SIZE], bool *pending,
                         struct buffer *result, struct error *err)
{
    struct database *database = store->database;
    struct blob blob = {0};
    *pending = false;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database,
        "SELECT runs.id, state, result_checksum, " BLOB_SIZE ", file_name, bytes FROM entries JOIN runs ON "
        "runs.number = run LEFT JOIN results ON entry = entries.number WHERE entries.number = ? AND tenant = ?",
        VALUES(INTEGER(entry), TEXT(tenant)));
    if (database_next(database)) {
        database_text(database, run, ID_SIZE);
        *pending = database_integer(database) == ENTRY_PENDING;
        read_blob(database, &blob);
    }
    bool intact = true;
    bool ok = database_end(database) && (blob.size == 0 || blobs_complete(store, &blob, &intact, err));
    *result = blob.bytes;
    return ok && (intact || fail(err, ERROR_USER,
                                 "the journal of the run %s in %s is damaged: the result of entry %" PRId64
                                 " does not match its checksum",
                                 run, store->directory, entry));
}

bool journal_forget_results(struct store *store, const int64_t *entries, size_t count, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    for (size_t i = 0; i < count; i++)
        database_execute(store->database, "DELETE FROM results WHERE entry = ?", VALUES(INTEGER(entries[i])));
    return database_end(store->database);
}

/* Fails the transaction unless the run can be restored from its row. */
static void check_run(struct store *store, int64_t run, struct error *err)
{
    struct database *database = store->database;
    database_query(database, "SELECT checksum IS " RUN_CHECKSUM ", held_back FROM runs WHERE number = ?",
                   VALUES(INTEGER(run)));
    bool intact = database_next(database) && database_integer(database);
    const char *held_back = intact ? database_text_view(database) : NULL;
    if (database_has_failed(database) || (intact && !held_back))
        return;
    if (intact)
        error_set(err, ERROR_USER, "%s. " HELD_BACK, held_back);
    else
        error_set(err, ERROR_USER,
                  "its journal in %s/" DATABASE_FILE
                  " is damaged: its settings do not match their checksum. " HELD_BACK,
                  store->directory);
    database_abort(database);
}

bool journal_read_snapshot(struct store *store, int64_t run, struct snapshot_record *out, struct error *err)
{
    struct database *database = store->database;
    *out = (struct snapshot_record){0};
    database_begin(database, SURVIVES_CRASH, err);
    check_run(store, run, err);
    database_query(database, "SELECT snapshot, snapshot_entry FROM runs WHERE number = ?", VALUES(INTEGER(run)));
    if (database_next(database)) {
        database_text(database, out->file, sizeof out->file);
        out->entry = database_integer(database);
    }
    return database_end(database);
}

bool journal_write_snapshot(struct store *store, int64_t run, const struct snapshot_record *snapshot, struct error *err)
{
#define BEHIND_SNAPSHOT "run = ?1 AND number <= ?2 AND number > (SELECT snapshot_entry FROM runs WHERE number = ?1)"
    struct database *database = store->database;
    const struct value *range = VALUES(INTEGER(run), INTEGER(snapshot->entry));
    database_begin(database, SURVIVES_POWER_LOSS, err);
    check_run(store, run, err); /* or the new checksum would hide the damage */
    database_execute(
        database, "DELETE FROM requests WHERE entry IN (SELECT number FROM entries WHERE " BEHIND_SNAPSHOT ")", range);
    database_execute(database, "UPDATE entries SET state = ?3, file = NULL WHERE " BEHIND_SNAPSHOT,
                     VALUES(range[0], range[1], INTEGER(ENTRY_NO_OP)));
    database_execute(database,
                     "DELETE FROM entries WHERE run = ?1 AND number <= ?2 AND seq_id <= (SELECT max(seq_id) - ?3 FROM "
                     "entries WHERE run = ?1) AND number NOT IN (SELECT entry FROM results)",
                     VALUES(range[0], range[1], INTEGER(REMEMBERED_SEQ_IDS)));
    database_execute(database, "UPDATE runs SET snapshot_entry = ?2, snapshot = ?3 WHERE number = ?1",
                     VALUES(range[0], range[1], TEXT(snapshot->file)));
    database_execute(database, "UPDATE runs SET checksum = " RUN_CHECKSUM " WHERE number = ?", VALUES(range[0]));
    return database_end(database);
}
