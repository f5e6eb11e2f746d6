/* Two columns are named otherwise than their fields in struct journal_entry: `attempts` holds `crashes`, and `folded`
 * holds `replica_usage.reduced`. */
#include "engine/store/journal.h"

#include "engine/store/internal.h"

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

int64_t insert_entry(struct database *database, int64_t run, int64_t seq_id, const struct buffer *request)
{
    int64_t entry = database_execute(database, "INSERT INTO entries (run, seq_id, created) VALUES (?, nullif(?, 0), ?)",
                                     VALUES(INTEGER(run), INTEGER(seq_id), INTEGER(time(NULL))));
    database_execute(database, "UPDATE runs SET last_request = ?2 WHERE number = ?1 AND last_request IS NOT ?2",
                     VALUES(INTEGER(run), INTEGER(time(NULL))));
    database_execute(database, "INSERT INTO requests VALUES (?, ?)", VALUES(INTEGER(entry), BLOB(request)));
    return entry;
}

bool journal_append(struct store *store, int64_t run, int64_t seq_id, const struct buffer *request,
                    bool after_lost_gradient, int64_t *entry, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    if (after_lost_gradient)
        database_execute(store->database, "INSERT INTO entries (run, created, state) VALUES (?, ?, ?)",
                         VALUES(INTEGER(run), INTEGER(time(NULL)), INTEGER(ENTRY_LOST_GRADIENT)));
    *entry = insert_entry(store->database, run, seq_id, request);
    return database_end(store->database);
}

bool journal_next(struct store *store, int64_t run, int64_t after, bool pending_only, struct journal_entry *out,
                  struct error *err)
{
    struct database *database = store->database;
    *out = (struct journal_entry){0};
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database,
        "SELECT number, state, attempts, replicas, folded, file, bytes FROM entries LEFT JOIN requests ON entry = "
        "number WHERE run = ? AND number > ? AND (state = ? OR (state != ? AND NOT ?)) ORDER BY number LIMIT 1",
        VALUES(INTEGER(run), INTEGER(after), INTEGER(ENTRY_PENDING), INTEGER(ENTRY_NO_OP), INTEGER(pending_only)));
    if (database_next(database)) {
        out->number = database_integer(database);
        out->state = (enum entry_state)database_integer(database);
        out->crashes = (int)database_integer(database);
        out->replica_usage.replicas = (int)database_integer(database);
        out->replica_usage.reduced = database_integer(database);
        database_text(database, out->file, sizeof out->file);
        database_blob(database, &out->request);
    }
    bool ok = database_end(database);
    if (!ok)
        buffer_free(&out->request);
    return ok;
}

bool journal_set_crashes(struct store *store, int64_t entry, int crashes, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    database_execute(store->database, "UPDATE entries SET attempts = ? WHERE number = ?",
                     VALUES(INTEGER(crashes), INTEGER(entry)));
    return database_end(store->database);
}

bool journal_store_answer(struct store *store, int64_t entry, const struct journal_answer *answer, struct error *err)
{
    struct database *database = store->database;
    bool replayable = answer->state == ENTRY_APPLIED;
    database_begin(database, SURVIVES_POWER_LOSS, err);
    database_execute(database,
                     "UPDATE entries SET state = ?, attempts = 0, replicas = ?, folded = ?, file = iif(?, file, NULL) "
                     "WHERE number = ?",
                     VALUES(INTEGER(answer->state), INTEGER(answer->replica_usage.replicas),
                            INTEGER(answer->replica_usage.reduced), INTEGER(replayable), INTEGER(entry)));
    if (!replayable)
        database_execute(database, "DELETE FROM requests WHERE entry = ?", VALUES(INTEGER(entry)));
    database_execute(database, "REPLACE INTO results VALUES (?, ?)", VALUES(INTEGER(entry), BLOB(&answer->result)));
    if (answer->checkpoint)
        insert_checkpoint(database, answer->checkpoint);
    if (answer->sampler)
        insert_sampler(database, answer->sampler);
    return database_end(database);
}

bool journal_read_result(struct store *store, const char *tenant, int64_t entry, char run[ID_SIZE], bool *pending,
                         struct buffer *result, struct error *err)
{
    struct database *database = store->database;
    *pending = false;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database,
        "SELECT runs.id, state, bytes FROM entries JOIN runs ON runs.number = run LEFT JOIN results ON entry = "
        "entries.number WHERE entries.number = ? AND tenant = ?",
        VALUES(INTEGER(entry), TEXT(tenant)));
    if (database_next(database)) {
        database_text(database, run, ID_SIZE);
        *pending = database_integer(database) == ENTRY_PENDING;
        database_blob(database, result);
    }
    return database_end(database);
}

bool journal_forget_results(struct store *store, const int64_t *entries, size_t count, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    for (size_t i = 0; i < count; i++)
        database_execute(store->database, "DELETE FROM results WHERE entry = ?", VALUES(INTEGER(entries[i])));
    return database_end(store->database);
}

bool journal_read_snapshot(struct store *store, int64_t run, struct snapshot_record *out, struct error *err)
{
    struct database *database = store->database;
    *out = (struct snapshot_record){0};
    database_begin(database, SURVIVES_CRASH, err);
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
    return database_end(database);
}
