#include "engine/store/catalog.h"

#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/reserve.h"

#include <time.h>

/* All searches bind the same numbered parameters, in the order in which `begin` lists them. */
#define AMONG(value, list) "(" list " IS NULL OR " value " IN (SELECT value FROM json_each(" list ")))"
#define HAS_PAIRS(map) \
    "NOT EXISTS (SELECT key, value FROM json_each(?6) EXCEPT SELECT key, value FROM json_each(" map "))"
#define LIVE "(expires IS NULL OR expires > ?12)"
#define PROJECT_OF_SESSION "coalesce(json_extract(details, '$.project_id'), 'default')"
#define PROJECT_OF_RUN "coalesce(project, " PROJECT_OF_SESSION ")"
#define SESSIONS_CHECKPOINTS "FROM checkpoints JOIN runs ON runs.number = run WHERE session = sessions.id AND " LIVE

static void begin(struct database *database, const char *sql, const struct catalog_search *search, struct error *err)
{
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, sql,
                   VALUES(TEXT(search->tenant), INTEGER(search->with_published), TEXT(search->owners),
                          TEXT(search->projects), TEXT(search->id), TEXT(search->metadata), TEXT(search->after),
                          TEXT(search->name_words), TEXT(search->statuses), TEXT(search->base_models),
                          INTEGER(search->kind), INTEGER(time(NULL))));
}

/* Moves to the next row of the requested page. `total` counts the rows outside the page too. */
static bool next_in_page(struct database *database, const struct catalog_search *search, int64_t *total)
{
    while (database_next(database))
        if (++*total > search->offset && *total - search->offset <= search->limit)
            return true;
    return false;
}

bool catalog_sessions(struct store *store, const struct catalog_search *search, catalog_visitor *visit, void *context,
                      int64_t *total, struct error *err)
{
    /* clang-format off */
    static const char sql[] =
        "SELECT id, tenant, " PROJECT_OF_SESSION ", json_extract(details, '$.display_name') AS name,"
        "  json_extract(details, '$.user_metadata'), finish_reason, finish_detail, created,"
        "  (SELECT count(*) " SESSIONS_CHECKPOINTS "), (SELECT sum(size) " SESSIONS_CHECKPOINTS "),"
        "  (SELECT json_group_array(id) FROM runs WHERE session = sessions.id),"
        "  (SELECT json_group_array(id) FROM samplers WHERE session = sessions.id)"
        " FROM sessions WHERE tenant = ?1 AND " AMONG("tenant", "?3") " AND " AMONG(PROJECT_OF_SESSION, "?4")
        "  AND " AMONG("coalesce(finish_reason, 'active')", "?9") " AND " HAS_PAIRS("details, '$.user_metadata'")
        "  AND (coalesce(?5, ?8) IS NULL OR id = ?5 OR (?8 IS NOT NULL AND NOT EXISTS"
        "    (SELECT 1 FROM json_each(?8) WHERE NOT instr(lower(coalesce(name, '')), lower(value)))))"
        "  AND (?7 IS NULL OR rowid < (SELECT rowid FROM sessions WHERE id = ?7))"
        " ORDER BY rowid DESC";
    /* clang-format on */
    struct database *database = store->database;
    begin(database, sql, search, err);
    for (*total = 0; next_in_page(database, search, total);) {
        struct listed_session session;
        session.id = database_text_view(database);
        session.tenant = database_text_view(database);
        session.project = database_text_view(database);
        session.display_name = database_text_view(database);
        session.metadata = database_text_view(database);
        session.finish_reason = database_text_view(database);
        session.finish_detail = database_text_view(database);
        session.created = database_integer(database);
        session.checkpoints = database_integer(database);
        session.checkpoint_bytes = database_integer(database);
        session.runs = database_text_view(database);
        session.samplers = database_text_view(database);
        visit(context, &session);
    }
    return database_end(database);
}

bool catalog_runs(struct store *store, const struct catalog_search *search, catalog_visitor *visit, void *context,
                  int64_t *total, struct error *err)
{
    /* clang-format off */
    static const char sql[] =
        "SELECT runs.id, runs.tenant, base_model, metadata, rank, coalesce(last_request, runs.created)"
        " FROM runs LEFT JOIN sessions ON sessions.id = session"
        " WHERE (runs.tenant = ?1 OR (?2 AND runs.number IN (SELECT run FROM checkpoints WHERE public AND " LIVE ")))"
        "  AND (?5 IS NULL OR runs.id = ?5) AND " AMONG(PROJECT_OF_RUN, "?4")
        " ORDER BY runs.number DESC";
    /* clang-format on */
    struct database *database = store->database;
    begin(database, sql, search, err);
    for (*total = 0; next_in_page(database, search, total);) {
        struct listed_run run;
        run.id = database_text_view(database);
        run.tenant = database_text_view(database);
        run.base_model = database_text_view(database);
        run.metadata = database_text_view(database);
        run.rank = database_integer(database);
        run.last_request = database_integer(database);
        visit(context, &run);
    }
    return database_end(database);
}

bool catalog_checkpoints(struct store *store, const struct catalog_search *search, catalog_visitor *visit,
                         void *context, int64_t *total, struct error *err)
{
    /* clang-format off */
    static const char sql[] =
        "SELECT checkpoints.number, path, base_model, checkpoints.metadata, kind, size, checkpoints.created, expires, public"
        " FROM checkpoints JOIN runs ON runs.number = run LEFT JOIN sessions ON sessions.id = session"
        " WHERE (runs.tenant = ?1 OR (?2 AND public)) AND " LIVE " AND " AMONG("runs.tenant", "?3")
        "  AND " AMONG(PROJECT_OF_RUN, "?4") " AND " AMONG("base_model", "?10") " AND " HAS_PAIRS("checkpoints.metadata")
        "  AND (?5 IS NULL OR runs.id = ?5) AND ?11 IN (-1, kind) AND (?7 IS NULL OR checkpoints.number < ?7 + 0)"
        " ORDER BY checkpoints.number DESC";
    /* clang-format on */
    struct database *database = store->database;
    begin(database, sql, search, err);
    for (*total = 0; next_in_page(database, search, total);) {
        struct listed_checkpoint checkpoint;
        checkpoint.cursor = database_text_view(database);
        checkpoint.path = database_text_view(database);
        checkpoint.base_model = database_text_view(database);
        checkpoint.metadata = database_text_view(database);
        checkpoint.kind = database_integer(database);
        checkpoint.size = database_integer(database);
        checkpoint.created = database_integer(database);
        checkpoint.expires = database_integer(database);
        checkpoint.is_public = database_integer(database);
        visit(context, &checkpoint);
    }
    return database_end(database);
}

static bool change_one(struct store *store, const char *sql, const struct value *values, const char *what,
                       struct error *err)
{
    database_begin(store->database, SURVIVES_POWER_LOSS, err);
    database_execute(store->database, sql, values);
    bool found = database_changes(store->database) > 0;
    return database_end(store->database) &&
           (found || fail(err, ERROR_NOT_FOUND, "this key has no %s %.400s", what, values[0].text));
}

bool catalog_change_checkpoint(struct store *store, const char *tenant, const char *path, enum checkpoint_change change,
                               int64_t value, struct error *err)
{
#define OWN \
    " WHERE path = ?1 AND run IN (SELECT number FROM runs WHERE tenant = ?2) AND (expires IS NULL OR expires > ?4)"
    static const char *const statements[] = {
        [CHECKPOINT_DELETE] = "DELETE FROM checkpoints" OWN,
        [CHECKPOINT_SET_PUBLIC] = "UPDATE checkpoints SET public = ?3" OWN,
        [CHECKPOINT_SET_LIFETIME] = "UPDATE checkpoints SET expires = ?4 + nullif(?3, 0)" OWN,
    };
    const struct value *values = VALUES(TEXT(path), TEXT(tenant), INTEGER(value), INTEGER(time(NULL)));
    bool ok = change_one(store, statements[change], values, "checkpoint", err);
    if (change != CHECKPOINT_DELETE)
        return ok;
    /* Deleting a checkpoint is how a user makes room on a full disk, and yet it needs a little room itself. */
    while (!ok && err->kind == ERROR_SERVER && reserve_release(store->directory))
        ok = change_one(store, statements[change], values, "checkpoint", err);
    if (ok)
        files_sweep(store);
    return ok;
}

bool catalog_set_project(struct store *store, const char *tenant, const char *session, const char *project,
                         struct error *err)
{
    return change_one(
        store, "UPDATE sessions SET details = json_set(details, '$.project_id', ?3) WHERE id = ?1 AND tenant = ?2",
        VALUES(TEXT(session), TEXT(tenant), TEXT(project)), "session", err);
}
