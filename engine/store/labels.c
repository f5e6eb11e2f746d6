#include "engine/store/labels.h"

#include "base/file.h"
#include "base/text.h"
#include "engine/store/internal.h"

#include <inttypes.h>
#include <time.h>

/* A label, from the columns of `history` and of a query. It belongs to the commit that is about to be made. */
#define LABEL                                                                                                  \
    "json_object('owner', tenant, 'path', path, 'kind', kind, 'metadata', metadata, 'recipients', recipients," \
    " 'run', run_id, 'run_metadata', run_metadata, 'base_model', base_model, 'seed', seed,"                    \
    " 'token_budget', token_budget, 'file', file, 'created', created, 'database', history.id, 'commit', commits + 1)"

/* The checkpoints, with the columns that LABEL needs. */
#define CHECKPOINTS                                                                                                   \
    "(SELECT checkpoints.*, tenant, runs.id AS run_id, runs.metadata AS run_metadata, base_model, seed, token_budget" \
    " FROM checkpoints JOIN runs ON runs.number = run)"

void labels_compose(struct database *database, const struct run_record *run, const struct checkpoint_record *checkpoint,
                    const char *file, struct buffer *out)
{
    static const struct checkpoint_record none;
    checkpoint = checkpoint ? checkpoint : &none;
    database_query(database,
                   "SELECT " LABEL " FROM history, (SELECT ?1 AS tenant, ?2 AS path, iif(?2 IS NULL, NULL, ?3) AS kind,"
                   "  ?4 AS metadata, ?5 AS recipients, ?6 AS run_id, (SELECT metadata FROM runs WHERE id = ?6) AS"
                   "  run_metadata, ?7 AS base_model, ?8 AS seed, ?9 AS token_budget, ?10 AS file, ?11 AS created)",
                   VALUES(TEXT(run->tenant), TEXT(checkpoint->path), INTEGER(checkpoint->kind),
                          TEXT(checkpoint->metadata), TEXT(checkpoint->recipients), TEXT(run->id),
                          TEXT(run->base_model), INTEGER(run->seed), INTEGER(run->token_budget), TEXT(file),
                          INTEGER(time(NULL))));
    if (database_next(database))
        database_blob(database, out);
}

void labels_salvage(struct database *database, struct buffer *out)
{
    struct error ignored; /* the damage may end the query at any row */
    int format;
    if (!database_read_format(database, schema_format, &format, &ignored) || format != 1)
        return;
    database_begin(database, SURVIVES_CRASH, &ignored);
    database_query(database,
                   "SELECT " LABEL " FROM (SELECT NULL AS id, 0 AS commits) AS history, " CHECKPOINTS
                   " WHERE instr(path, 'tinker://' || run_id || '/') = 1 AND kind IN (0, 1, 2)",
                   NULL);
    while (database_next(database)) {
        size_t start = out->size;
        const char *label = database_text_view(database);
        if (label && buffer_append(out, label, strlen(label) + 1, &ignored))
            text_sanitize((char *)out->data + start);
    }
    (void)database_end(database);
}

static bool separate_path(const struct store *store, int64_t number, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/" LABELS_FOLDER "/%" PRId64 ".json", store->directory, number);
}

void labels_find_lost(struct store *store)
{
    struct database *database = store->database;
    char path[PATH_MAX];
    struct error ignored; /* the next start looks again */
    database_begin(database, SURVIVES_CRASH, &ignored);
    for (int64_t number = 0;;) {
        database_query(database, "SELECT number FROM checkpoints WHERE number > ? AND label = ? ORDER BY number",
                       VALUES(INTEGER(number), INTEGER(LABEL_SEPARATE)));
        if (!database_next(database))
            break;
        number = database_integer(database);
        if (separate_path(store, number, path, &ignored) && !file_exists(path))
            database_execute(database, "UPDATE checkpoints SET label = ? WHERE number = ?",
                             VALUES(INTEGER(LABEL_MISSING), INTEGER(number)));
    }
    (void)database_end(database);
}

/* Gives the number of a checkpoint without a label, or 0, and the label that it should have. */
static bool find_missing(struct database *database, int64_t *number, struct buffer *label, struct error *err)
{
    *number = 0;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, "SELECT number, " LABEL " FROM history, " CHECKPOINTS " WHERE label = 0 LIMIT 1", NULL);
    if (database_next(database)) {
        *number = database_integer(database);
        database_blob(database, label);
    }
    return database_end(database) && buffer_terminate(label, err);
}

/* Returns whether it wrote a label. */
static bool write_one(struct store *store, struct buffer *label, struct error *err)
{
    char path[PATH_MAX];
    int64_t number;
    if (!find_missing(store->database, &number, label, err) || !number || !separate_path(store, number, path, err) ||
        !file_write(path, (const char *)label->data, 0600, err))
        return false;
    database_begin(store->database, SURVIVES_CRASH, err);
    database_execute(store->database, "UPDATE checkpoints SET label = ? WHERE number = ?",
                     VALUES(INTEGER(LABEL_SEPARATE), INTEGER(number)));
    return database_end(store->database);
}

void labels_write_missing(struct store *store)
{
    struct buffer label = {0};
    struct error ignored;
    /* The lock keeps a sweep from looking for the label of a deleted checkpoint just before it is written. */
    for (bool wrote = true; wrote;) {
        pthread_mutex_lock(&store->lock);
        wrote = write_one(store, &label, &ignored);
        pthread_mutex_unlock(&store->lock);
    }
    buffer_free(&label);
}
