#include "engine/store/models.h"

#include "engine/store/internal.h"

/* What a row must have in common with a model, besides the format 1 fingerprint. The closest match comes first. */
enum match { MATCH_NAME_AND_GROUP, MATCH_NAME, MATCH_GROUP, MATCH_ANY, MATCH_COUNT };

/* A NULL name or group matches every row. A sampler has no group, but follows its run if it has one. */
static void upgrade_rows(struct database *database, const struct model_record *model, const char *name,
                         const char *group)
{
    const struct value *values =
        VALUES(INTEGER(model->fingerprint), INTEGER(model->format_1_fingerprint), TEXT(name), TEXT(group));
    database_execute(database,
                     "UPDATE runs SET fingerprint = ?1 WHERE fingerprint = ?2 AND (?3 IS NULL OR base_model = ?3) "
                     "AND (?4 IS NULL OR group_name = ?4)",
                     values);
    database_execute(database,
                     "UPDATE samplers SET fingerprint = ?1 WHERE fingerprint = ?2 AND coalesce("
                     "(SELECT runs.fingerprint = ?1 FROM runs WHERE runs.id = samplers.run), "
                     "?4 IS NULL AND (?3 IS NULL OR base_model = ?3))",
                     values);
}

static bool is_ambiguous(const struct model_record *model, const struct model_record *models, int count)
{
    for (const struct model_record *other = models; other < models + count; other++)
        if (other->format_1_fingerprint == model->format_1_fingerprint && other->fingerprint != model->fingerprint)
            return true;
    return false;
}

bool models_upgrade_fingerprints(struct store *store, const struct model_record *models, int count, struct error *err)
{
    struct database *database = store->database;
    database_begin(database, SURVIVES_POWER_LOSS, err);
    for (enum match match = 0; match < MATCH_COUNT; match++) {
        for (const struct model_record *model = models; model < models + count; model++) {
            const char *group = match == MATCH_NAME_AND_GROUP || match == MATCH_GROUP ? model->group : NULL;
            if (match == MATCH_NAME_AND_GROUP || match == MATCH_NAME)
                for (const char *const *name = model->names; *name; name++)
                    upgrade_rows(database, model, *name, group);
            else if (match == MATCH_GROUP || !is_ambiguous(model, models, count))
                upgrade_rows(database, model, NULL, group);
        }
    }
    for (const struct model_record *model = models; model < models + count; model++)
        database_execute(
            database, "UPDATE runs SET base_model = ? WHERE base_model = '" UNKNOWN_BASE_MODEL "' AND fingerprint = ?",
            VALUES(TEXT(model->names[0]), INTEGER(model->fingerprint)));
    return database_end(database);
}

bool models_find_newest_run(struct store *store, uint64_t fingerprint, int64_t *number, struct error *err)
{
    database_begin(store->database, SURVIVES_CRASH, err);
    database_query(store->database, "SELECT coalesce(max(number), 0) FROM runs WHERE fingerprint = ?",
                   VALUES(INTEGER(fingerprint)));
    *number = database_next(store->database) ? database_integer(store->database) : 0;
    return database_end(store->database);
}
