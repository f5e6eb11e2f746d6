#include "engine/store/catalog.h"

#include "engine/store/files.h"
#include "engine/store/internal.h"
#include "engine/store/reserve.h"

#include <time.h>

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
    return change_one(store,
                      "UPDATE sessions SET details = json_set(" READABLE_JSON(
                          "details") ", '$.project_id', ?3) WHERE id = ?1 AND tenant = ?2",
                      VALUES(TEXT(session), TEXT(tenant), TEXT(project)), "session", err);
}
