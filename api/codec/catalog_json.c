#include "api/codec/catalog_json.h"

#include "api/codec/fields.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define MAX_PAGE_SIZE 1000000
#define MAX_SEARCHED_NAME 256 /* bytes */

static const char *const checkpoint_types[CHECKPOINT_KINDS] = {"training", "sampler", "external"};

/* Parses stored user_metadata, and turns each value that is not a string into its JSON text. The SDK sends values of
 * any type, but accepts only strings back. */
static json_t *metadata_of(const char *text)
{
    json_t *metadata = text ? json_loads(text, 0, NULL) : NULL, *value;
    const char *key;
    json_object_foreach (metadata, key, value) {
        char *dumped = json_is_string(value) ? NULL : json_dumps(value, JSON_ENCODE_ANY);
        if (dumped)
            json_object_set_new(metadata, key, json_string(dumped));
        free(dumped);
    }
    return metadata ? metadata : json_null();
}

json_t *catalog_json_session_id(const void *item)
{
    return json_string(((const struct listed_session *)item)->id);
}

json_t *catalog_json_session_details(const void *item)
{
    const struct listed_session *session = item;
    return json_pack("{so so so ss?}", "training_run_ids", json_loads(session->runs, 0, NULL), "sampler_ids",
                     json_loads(session->samplers, 0, NULL), "user_metadata", metadata_of(session->metadata),
                     "display_name", session->display_name);
}

bool catalog_json_is_client_reason(const char *reason)
{
    return text_equal(reason, "success") || text_equal(reason, "errored") || text_equal(reason, "interrupted");
}

/* The SDK has no status for a session that was abandoned, and could not read a page that held another reason. */
static json_t *status_of(const struct listed_session *session)
{
    if (!session->finish_reason)
        return json_pack("{ss}", "type", "active");
    if (!catalog_json_is_client_reason(session->finish_reason))
        return json_null();
    return json_pack("{ss s{ss} ss?}", "type", "client_finished", "reason", "type", session->finish_reason, "detail",
                     session->finish_detail);
}

json_t *catalog_json_session_summary(const void *item)
{
    const struct listed_session *session = item;
    return json_pack("{ss so ss ss so sI sI ss? so s{so ss}}", "session_id", session->id, "created_at",
                     json_time(session->created), "owner", session->tenant, "project_id", session->project, "status",
                     status_of(session), "checkpoints_count", (json_int_t)session->checkpoints,
                     "checkpoint_storage_bytes", (json_int_t)session->checkpoint_bytes, "display_name",
                     session->display_name, "user_metadata", metadata_of(session->metadata), "cursor",
                     "last_created_at", json_time(session->created), "last_session_id", session->id);
}

json_t *catalog_json_run(const void *item)
{
    const struct listed_run *run = item;
    return json_pack("{ss ss ss sb sb sI so so}", "training_run_id", run->id, "base_model", run->base_model,
                     "model_owner", run->tenant, "is_lora", true, "corrupted", false, "lora_rank",
                     (json_int_t)run->rank, "last_request_time", json_time(run->last_request), "user_metadata",
                     metadata_of(run->metadata));
}

json_t *catalog_json_checkpoint(const void *item)
{
    const struct listed_checkpoint *checkpoint = item;
    const char *id = strchr(checkpoint->path + strlen("tinker://"), '/');
    return json_pack("{ss ss so ss sI sb so so ss s{so ss}}", "checkpoint_id", id ? id + 1 : "", "checkpoint_type",
                     checkpoint_types[(size_t)checkpoint->kind % CHECKPOINT_KINDS], "time",
                     json_time(checkpoint->created), "tinker_path", checkpoint->path, "size_bytes",
                     (json_int_t)checkpoint->size, "public", checkpoint->is_public != 0, "expires_at",
                     json_time(checkpoint->expires), "user_metadata", metadata_of(checkpoint->metadata), "base_model",
                     checkpoint->base_model, "cursor", "last_created_at", json_time(checkpoint->created),
                     "last_checkpoint_uuid", checkpoint->cursor);
}

/* Writes `list` as JSON text in the arena, and frees the list. An error calls it `key`. */
static bool dump_list(const char *key, json_t *list, struct arena *arena, const char **out, struct error *err)
{
    json_t *holder = json_pack("{so}", key, list);
    bool ok =
        holder ? field_dump(holder, key, FIELD_MAX_FILTER, arena, out, err) : fail(err, ERROR_SERVER, "out of memory");
    json_decref(holder);
    return ok;
}

bool catalog_json_parse_query(const json_t *query, struct arena *arena, struct catalog_search *search,
                              struct error *err)
{
    const char *scope = "owned", *project = NULL;
    if (!field_int64(query, "limit", 0, MAX_PAGE_SIZE, &search->limit, err) ||
        !field_int64(query, "offset", 0, INT32_MAX, &search->offset, err) ||
        !field_text(query, "access_scope", &scope, err) || !field_text(query, "project_id", &project, err))
        return false;
    search->with_published = search->with_published || text_equal(scope, "accessible");
    return !project || dump_list("project_id", json_pack("[s]", project), arena, &search->projects, err);
}

static json_t *words_of(const char *text)
{
    json_t *words = json_array();
    for (; *(text += strspn(text, " \t")); text += strcspn(text, " \t"))
        json_list_add(&words, json_stringn(text, strcspn(text, " \t")));
    return words;
}

/* Flattens a search's status filters into the list that the catalog takes: "active", and reasons for finishing. */
static json_t *statuses_of(const json_t *queries)
{
    json_t *statuses = json_array(), *every_reason = json_pack("[sss]", "success", "errored", "interrupted");
    for (size_t i = 0; i < json_array_size(queries); i++) {
        json_t *type = json_member(json_array_get(queries, i), "type"),
               *reasons = json_member(json_array_get(queries, i), "reasons");
        if (text_equal(json_string_value(type), "client_finished"))
            json_array_extend(statuses, reasons ? reasons : every_reason);
        else
            json_array_append(statuses, type);
    }
    json_decref(every_reason);
    return statuses;
}

bool catalog_json_parse_search(const json_t *body, struct arena *arena, struct catalog_search *search,
                               struct error *err)
{
    const json_t *owner = json_member(body, "owner"), *cursor = json_member(body, "cursor");
    const char *scope = "own", *name = NULL, *type = NULL;
    if (!field_int64(body, "limit", 1, MAX_PAGE_SIZE, &search->limit, err) || !field_text(owner, "type", &scope, err) ||
        !field_dump(owner, "owner_urns", FIELD_MAX_FILTER, arena, &search->owners, err) ||
        !field_dump(body, "project_ids", FIELD_MAX_FILTER, arena, &search->projects, err) ||
        !field_dump(body, "base_models", FIELD_MAX_FILTER, arena, &search->base_models, err) ||
        !field_dump_object(body, "user_metadata", FIELD_MAX_FILTER, arena, &search->metadata, err) ||
        !field_text(body, "session_id", &search->id, err) ||
        !field_name(body, "display_name", MAX_SEARCHED_NAME, &name, err) ||
        !field_text(body, "checkpoint_type", &type, err) ||
        !field_text(cursor, "last_session_id", &search->after, err) ||
        !field_text(cursor, "last_checkpoint_uuid", &search->after, err))
        return false;
    search->with_published = !text_equal(scope, "own");
    for (int kind = 0; type && kind < CHECKPOINT_KINDS; kind++)
        search->kind = text_equal(type, checkpoint_types[kind]) ? kind : search->kind;
    if (type && search->kind < 0)
        return fail(err, ERROR_USER, "checkpoint_type must be training, sampler or external");
    return (!name || dump_list("display_name", words_of(name), arena, &search->name_words, err)) &&
           (!json_member(body, "statuses") ||
            dump_list("statuses", statuses_of(json_member(body, "statuses")), arena, &search->statuses, err));
}
