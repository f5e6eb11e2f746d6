#include "engine/store/records.h"

#include <time.h>

#include "engine/store/internal.h"

#define RUN_COLUMNS                                                                                                   \
    "runs.number, runs.id, session, base_model, fingerprint, rank, train_attention, train_mlp, train_unembed, seed, " \
    "token_budget, group_name, runs.resources"
#define LIVE_CHECKPOINT "path = ? AND (expires IS NULL OR expires > ?)"

#define read_text(database, field) database_text(database, field, sizeof(field))

static void read_run(struct database *database, struct run_record *run)
{
    run->number = database_integer(database);
    read_text(database, run->id);
    read_text(database, run->session);
    read_text(database, run->base_model);
    run->fingerprint = (uint64_t)database_integer(database);
    run->lora.rank = (int)database_integer(database);
    run->lora.train_attention = database_integer(database);
    run->lora.train_mlp = database_integer(database);
    run->lora.train_unembed = database_integer(database);
    run->seed = (uint64_t)database_integer(database);
    run->token_budget = (int)database_integer(database);
    read_text(database, run->group);
    read_text(database, run->resources);
}

static void read_sampler(struct database *database, struct sampler_record *sampler)
{
    read_text(database, sampler->id);
    read_text(database, sampler->session);
    read_text(database, sampler->base_model);
    sampler->fingerprint = (uint64_t)database_integer(database);
    read_text(database, sampler->path);
    read_text(database, sampler->run);
    sampler->entry = database_integer(database);
    read_text(database, sampler->file);
}

bool records_visit(struct store *store, const struct record_visitor *visitor, struct error *err)
{
    struct database *database = store->database;
    bool ok = true;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database,
        "SELECT id, resources, finished IS NOT NULL FROM sessions WHERE finished IS NULL OR id IN (SELECT session FROM "
        "runs WHERE ended IS NULL)",
        NULL);
    for (struct session_record session; ok && database_next(database);) {
        read_text(database, session.id);
        read_text(database, session.resources);
        session.finished = database_integer(database);
        ok = visitor->session(visitor->context, &session, err);
    }
    database_query(database, "SELECT " RUN_COLUMNS " FROM runs WHERE ended IS NULL ORDER BY number", NULL);
    for (struct run_record run; ok && database_next(database);) {
        read_run(database, &run);
        ok = visitor->run(visitor->context, &run, err);
    }
    database_query(database,
                   "SELECT samplers.id, session, base_model, fingerprint, path, run, entry, file FROM samplers JOIN "
                   "sessions ON sessions.id = session WHERE finished IS NULL",
                   NULL);
    for (struct sampler_record sampler; ok && database_next(database);) {
        read_sampler(database, &sampler);
        ok = visitor->sampler(visitor->context, &sampler, err);
    }
    database_query(database,
                   "SELECT runs.id, entries.number FROM entries JOIN runs ON runs.number = run WHERE state = 0 ORDER "
                   "BY entries.number",
                   NULL);
    for (char run[ID_SIZE]; ok && database_next(database);) {
        read_text(database, run);
        ok = visitor->pending_entry(visitor->context, run, database_integer(database), err);
    }
    if (!ok)
        database_abort(database);
    return database_end(database);
}

bool records_add_session(struct store *store, const struct session_record *session, const char *details,
                         struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "INSERT INTO sessions (id, resources, created, details) VALUES (?, ?, ?, ?)",
                     VALUES(TEXT(session->id), TEXT(session->resources), INTEGER(time(NULL)), TEXT(details)));
    return database_end(store->database);
}

bool records_finish_session(struct store *store, const char *id, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "UPDATE sessions SET finished = ? WHERE id = ? AND finished IS NULL",
                     VALUES(INTEGER(time(NULL)), TEXT(id)));
    database_execute(store->database, "DELETE FROM samplers WHERE session = ?", VALUES(TEXT(id)));
    return database_end(store->database);
}

bool records_add_run(struct store *store, struct run_record *run, const char *metadata, const struct buffer *request,
                     int64_t *entry, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    run->number = database_execute(
        store->database,
        "INSERT INTO runs (id, session, created, metadata, base_model, fingerprint, rank, train_attention, train_mlp, "
        "train_unembed, seed, token_budget, group_name, resources) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        VALUES(TEXT(run->id), TEXT(run->session), INTEGER(time(NULL)), TEXT(metadata), TEXT(run->base_model),
               INTEGER(run->fingerprint), INTEGER(run->lora.rank), INTEGER(run->lora.train_attention),
               INTEGER(run->lora.train_mlp), INTEGER(run->lora.train_unembed), INTEGER(run->seed),
               INTEGER(run->token_budget), TEXT(run->group), TEXT(run->resources)));
    *entry = insert_entry(store->database, run->number, 0, request);
    return database_end(store->database);
}

bool records_end_run(struct store *store, const struct run_record *run, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "UPDATE runs SET ended = ?, snapshot = NULL WHERE number = ?",
                     VALUES(INTEGER(time(NULL)), INTEGER(run->number)));
    database_execute(store->database, "DELETE FROM entries WHERE run = ?", VALUES(INTEGER(run->number)));
    database_execute(store->database, "DELETE FROM samplers WHERE session = ?", VALUES(TEXT(run->session)));
    return database_end(store->database);
}

/* Moves to the row that a query of LIVE_CHECKPOINT found, or fails the transaction. */
static bool next_checkpoint(struct database *database, const char *path, struct error *err)
{
    if (database_next(database))
        return true;
    if (!database_has_failed(database))
        error_set(err, ERROR_NOT_FOUND, "there is no checkpoint %.400s", path);
    database_abort(database);
    return false;
}

static void find_checkpoint_file(struct database *database, const char *path, char file[STORE_FILE_NAME_SIZE],
                                 struct error *err)
{
    database_query(database, "SELECT file FROM checkpoints WHERE " LIVE_CHECKPOINT,
                   VALUES(TEXT(path), INTEGER(time(NULL))));
    if (next_checkpoint(database, path, err))
        database_text(database, file, STORE_FILE_NAME_SIZE);
}

void insert_sampler(struct database *database, const struct sampler_record *sampler)
{
    database_execute(database,
                     "INSERT INTO samplers (id, session, base_model, fingerprint, path, run, entry, file) VALUES (?, "
                     "?, ?, ?, ?, ?, ?, ?)",
                     VALUES(TEXT(sampler->id), TEXT(sampler->session), TEXT(sampler->base_model),
                            INTEGER(sampler->fingerprint), TEXT(sampler->path), TEXT(sampler->run),
                            INTEGER(sampler->entry), TEXT(sampler->file)));
}

bool records_add_sampler(struct store *store, struct sampler_record *sampler, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    if (sampler->path[0])
        find_checkpoint_file(store->database, sampler->path, sampler->file, err);
    insert_sampler(store->database, sampler);
    return database_end(store->database);
}

bool records_set_sampler_file(struct store *store, const char *id, const char *file, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "UPDATE samplers SET file = ? WHERE id = ?", VALUES(TEXT(file), TEXT(id)));
    return database_end(store->database);
}

void insert_checkpoint(struct database *database, const struct checkpoint_record *checkpoint)
{
    database_execute(database,
                     "REPLACE INTO checkpoints (path, run, kind, file, size, created, expires, metadata) VALUES (?1, "
                     "?2, ?3, ?4, ?5, ?6, ?6 + nullif(?7, 0), ?8)",
                     VALUES(TEXT(checkpoint->path), INTEGER(checkpoint->run), INTEGER(checkpoint->kind),
                            TEXT(checkpoint->file), INTEGER(checkpoint->size), INTEGER(time(NULL)),
                            INTEGER(checkpoint->lifetime), TEXT(checkpoint->metadata)));
}

bool records_find_checkpoint(struct store *store, const char *path, enum checkpoint_kind *kind, struct run_record *run,
                             struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(
        database, "SELECT kind, " RUN_COLUMNS " FROM checkpoints JOIN runs ON runs.number = run WHERE " LIVE_CHECKPOINT,
        VALUES(TEXT(path), INTEGER(time(NULL))));
    if (next_checkpoint(database, path, err)) {
        *kind = (enum checkpoint_kind)database_integer(database);
        read_run(database, run);
    }
    return database_end(database);
}

bool records_pin_checkpoint(struct store *store, const char *path, int64_t entry, char file[STORE_FILE_NAME_SIZE],
                            struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    find_checkpoint_file(store->database, path, file, err);
    database_execute(store->database, "UPDATE entries SET file = ? WHERE number = ?",
                     VALUES(TEXT(file), INTEGER(entry)));
    return database_end(store->database);
}
