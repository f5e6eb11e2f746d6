#include "engine/store/records.h"

#include "engine/store/internal.h"
#include "engine/store/labels.h"

#include <time.h>

#define READABLE_CHECKPOINT                                                                                       \
    " FROM checkpoints JOIN runs ON runs.number = run WHERE path = ?1 AND (expires IS NULL OR expires > ?2) AND " \
    "(public OR tenant = coalesce(?3, tenant))"
#define read_text(database, field) database_text(database, field, sizeof(field))

void read_run(struct database *database, struct run_record *run)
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
    /* A damaged number must not index the table of optimizers. The row's checksum reveals the damage. */
    uint64_t optimizer = (uint64_t)database_integer(database);
    run->lora.optimizer = optimizer < OPTIMIZER_COUNT ? (enum optimizer_id)optimizer : OPTIMIZER_ADAMW;
    run->seed = (uint64_t)database_integer(database);
    run->token_budget = (int)database_integer(database);
    read_text(database, run->group);
    read_text(database, run->resources);
    read_text(database, run->tenant);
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
    sampler->inflight = database_integer(database);
}

bool records_visit(struct store *store, const struct record_visitor *visitor, struct error *err)
{
    struct database *database = store->database;
    bool ok = true;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database,
                   "SELECT id, tenant, resources, finished IS NOT NULL FROM sessions WHERE finished IS NULL OR id IN "
                   "(SELECT session FROM runs WHERE ended IS NULL)",
                   NULL);
    for (struct session_record session; ok && database_next(database);) {
        read_text(database, session.id);
        read_text(database, session.tenant);
        read_text(database, session.resources);
        session.finished = database_integer(database);
        ok = visitor->session(visitor->context, &session, err);
    }
    database_query(database, "SELECT " RUN_COLUMNS " FROM runs WHERE ended IS NULL ORDER BY number", NULL);
    for (struct run_record run; ok && database_next(database);) {
        read_run(database, &run);
        ok = visitor->run(visitor->context, &run, err);
    }
    database_query(
        database,
        "SELECT samplers.id, session, base_model, fingerprint, path, run, entry, file, inflight FROM samplers JOIN "
        "sessions ON sessions.id = session WHERE finished IS NULL ORDER BY entry",
        NULL);
    for (struct sampler_record sampler; ok && database_next(database);) {
        read_sampler(database, &sampler);
        ok = visitor->sampler(visitor->context, &sampler, err);
    }
    database_query(database,
                   "SELECT runs.id, entries.number, " BLOB_SIZE
                   " FROM entries JOIN runs ON runs.number = run LEFT JOIN "
                   "requests ON entry = entries.number WHERE state = 0 AND entries.number > snapshot_entry "
                   "ORDER BY entries.number",
                   NULL);
    for (char run[ID_SIZE]; ok && database_next(database);) {
        read_text(database, run);
        int64_t entry = database_integer(database);
        ok = visitor->pending_entry(visitor->context, run, entry, (size_t)database_integer(database), err);
    }
    if (!ok)
        database_abort(database);
    return database_end(database);
}

bool records_add_session(struct store *store, const struct session_record *session, const char *details,
                         struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(
        store->database, "INSERT INTO sessions (id, tenant, resources, created, details) VALUES (?, ?, ?, ?, ?)",
        VALUES(TEXT(session->id), TEXT(session->tenant), TEXT(session->resources), INTEGER(time(NULL)), TEXT(details)));
    return database_end(store->database);
}

bool records_finish_session(struct store *store, const char *id, const char *reason, const char *detail,
                            struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(
        store->database,
        "UPDATE sessions SET finished = ?, finish_reason = ?, finish_detail = ? WHERE id = ? AND finished IS NULL",
        VALUES(INTEGER(time(NULL)), TEXT(reason), TEXT(detail), TEXT(id)));
    database_execute(store->database, "DELETE FROM samplers WHERE session = ?", VALUES(TEXT(id)));
    return database_end(store->database);
}

static void insert_run(struct database *database, struct run_record *run, const char *metadata, const char *project)
{
    run->number = database_execute(
        database,
        "INSERT INTO runs (id, session, created, metadata, base_model, fingerprint, rank, train_attention, train_mlp, "
        "train_unembed, optimizer, seed, token_budget, group_name, resources, tenant, project, ended) "
        "VALUES (?1, ?2, ?3, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, iif(?2 IS NULL, ?3, NULL))",
        VALUES(TEXT(run->id), TEXT(run->session), INTEGER(time(NULL)), TEXT(metadata), TEXT(run->base_model),
               INTEGER(run->fingerprint), INTEGER(run->lora.rank), INTEGER(run->lora.train_attention),
               INTEGER(run->lora.train_mlp), INTEGER(run->lora.train_unembed), INTEGER(run->lora.optimizer),
               INTEGER(run->seed), INTEGER(run->token_budget), TEXT(run->group), TEXT(run->resources),
               TEXT(run->tenant), TEXT(project)));
    database_execute(database, "UPDATE runs SET checksum = " RUN_CHECKSUM " WHERE number = ?",
                     VALUES(INTEGER(run->number)));
}

bool records_add_run(struct store *store, struct run_record *run, const char *metadata, const struct buffer *request,
                     int64_t *entry, struct error *err)
{
    struct database *database = store->database;
    struct blob small = {*request, .checksum = database_checksum(request)};
    database_begin(database, SURVIVES_POWER_LOSS, err);
    database_query(database, "SELECT last_entry, " RUN_COLUMNS " FROM runs WHERE id = ?", VALUES(TEXT(run->id)));
    if (database_next(database)) {
        *entry = database_integer(database);
        read_run(database, run);
    } else {
        insert_run(database, run, metadata, NULL);
        *entry = insert_entry(database, run->number, 0, &small);
    }
    return database_end(database);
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

/* Moves to the row that a query of READABLE_CHECKPOINT found, or fails the transaction. */
static bool next_checkpoint(struct database *database, const char *path, struct error *err)
{
    if (database_next(database))
        return true;
    if (!database_has_failed(database))
        error_set(err, ERROR_NOT_FOUND, "there is no checkpoint %.400s", path);
    database_abort(database);
    return false;
}

static void find_checkpoint_file(struct database *database, const char *tenant, const char *path,
                                 char file[STORE_FILE_NAME_SIZE], struct error *err)
{
    database_query(database, "SELECT file, recipients" READABLE_CHECKPOINT,
                   VALUES(TEXT(path), INTEGER(time(NULL)), TEXT(tenant)));
    if (!next_checkpoint(database, path, err))
        return;
    database_text(database, file, STORE_FILE_NAME_SIZE);
    if (database_text_view(database)) {
        error_set(err, ERROR_USER, "%s is encrypted, and can only be downloaded", path);
        database_abort(database);
    }
}

void insert_sampler(struct database *database, const struct sampler_record *sampler)
{
    database_execute(database,
                     "INSERT INTO samplers (id, session, base_model, fingerprint, path, run, entry, file, inflight) "
                     "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                     VALUES(TEXT(sampler->id), TEXT(sampler->session), TEXT(sampler->base_model),
                            INTEGER(sampler->fingerprint), TEXT(sampler->path), TEXT(sampler->run),
                            INTEGER(sampler->entry), TEXT(sampler->file), INTEGER(sampler->inflight)));
}

bool records_add_sampler(struct store *store, const char *tenant, struct sampler_record *sampler, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    if (sampler->path[0])
        find_checkpoint_file(store->database, tenant, sampler->path, sampler->file, err);
    insert_sampler(store->database, sampler);
    return database_end(store->database);
}

bool records_set_sampler_file(struct store *store, const char *id, const char *file, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "UPDATE samplers SET file = ? WHERE id = ?", VALUES(TEXT(file), TEXT(id)));
    return database_end(store->database);
}

bool records_remove_sampler(struct store *store, const char *id, struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, "DELETE FROM samplers WHERE id = ?", VALUES(TEXT(id)));
    return database_end(store->database);
}

void insert_checkpoint(struct database *database, const struct checkpoint_record *checkpoint)
{
    database_execute(database,
                     "REPLACE INTO checkpoints (path, run, kind, file, size, created, expires, metadata, recipients, "
                     "label) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6 + nullif(?7, 0), ?8, ?9, ?10)",
                     VALUES(TEXT(checkpoint->path), INTEGER(checkpoint->run), INTEGER(checkpoint->kind),
                            TEXT(checkpoint->file), INTEGER(checkpoint->size), INTEGER(time(NULL)),
                            INTEGER(checkpoint->lifetime), TEXT(checkpoint->metadata), TEXT(checkpoint->recipients),
                            INTEGER(LABEL_IN_FILE)));
}

bool records_find_checkpoint(struct store *store, const char *tenant, const char *path,
                             struct checkpoint_record *checkpoint, struct run_record *run, struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, "SELECT kind, file, size, recipients, " RUN_COLUMNS READABLE_CHECKPOINT,
                   VALUES(TEXT(path), INTEGER(time(NULL)), TEXT(tenant)));
    if (next_checkpoint(database, path, err)) {
        *checkpoint = (struct checkpoint_record){.kind = (enum checkpoint_kind)database_integer(database)};
        read_text(database, checkpoint->file);
        checkpoint->size = database_integer(database);
        read_text(database, checkpoint->recipients);
        read_run(database, run);
    }
    return database_end(database);
}

bool records_pin_checkpoint(struct store *store, const char *tenant, const char *path, int64_t entry,
                            char file[STORE_FILE_NAME_SIZE], struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    find_checkpoint_file(store->database, tenant, path, file, err);
    database_execute(store->database, "UPDATE entries SET file = ? WHERE number = ?",
                     VALUES(TEXT(file), INTEGER(entry)));
    seal_entry(store->database, entry);
    return database_end(store->database);
}

bool records_add_copy(struct store *store, struct run_record *run, const char *project, const char *source,
                      struct checkpoint_record *checkpoint, struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_POWER_LOSS, err);
    database_query(database, "SELECT 1 FROM runs WHERE id = ?", VALUES(TEXT(run->id)));
    if (!database_next(database)) {
        if (source)
            find_checkpoint_file(database, run->tenant, source, checkpoint->file, err);
        insert_run(database, run, NULL, project);
        checkpoint->run = run->number;
        insert_checkpoint(database, checkpoint);
        if (source)
            database_execute(database,
                             "UPDATE checkpoints SET label = ?, metadata = (SELECT metadata FROM checkpoints WHERE "
                             "path = ?) WHERE path = ?",
                             VALUES(INTEGER(LABEL_MISSING), TEXT(source), TEXT(checkpoint->path)));
    }
    bool ok = database_end(database);
    if (ok)
        labels_write_missing(store);
    return ok;
}
