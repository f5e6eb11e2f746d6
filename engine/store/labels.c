#include "engine/store/labels.h"

#include "base/file.h"
#include "engine/store/internal.h"

#include <inttypes.h>
#include <time.h>

/* A label, from the columns of the table `history` and of a query. It belongs to the commit that is about to be made.
 */
#define LABEL                                                                                                  \
    "json_object('owner', tenant, 'path', path, 'kind', kind, 'metadata', metadata, 'recipients', recipients," \
    " 'run', run_id, 'run_metadata', run_metadata, 'base_model', base_model, 'seed', seed,"                    \
    " 'token_budget', token_budget, 'file', file, 'created', created, 'database', history.id, 'commit', commits + 1)"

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

/* Gives the number of a checkpoint without a label, or 0, and the label that it should have. */
static bool find_missing(struct database *database, int64_t *number, struct buffer *label, struct error *err)
{
    *number = 0;
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database,
                   "SELECT number, " LABEL " FROM history, (SELECT checkpoints.*, tenant, runs.id AS run_id,"
                   "  runs.metadata AS run_metadata, base_model, seed, token_budget"
                   "  FROM checkpoints JOIN runs ON runs.number = run WHERE label = 0 LIMIT 1)",
                   NULL);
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
    if (!find_missing(store->database, &number, label, err) || !number ||
        !file_path(path, err, "%s/" LABELS_FOLDER "/%" PRId64 ".json", store->directory, number) ||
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
