/* The catalog answers a tenant's searches for sessions, runs and checkpoints, past ones included, and changes their
 * settings. */
#pragma once

#include "engine/store/records.h"

/* SQL for a column of JSON that a client sent. Format 1 took JSON that is nested too deeply for SQLite, whose functions
 * would fail the whole statement. Such a value counts as empty. */
#define READABLE_JSON(column) "iif(json_valid(" column "), " column ", '{}')"

/* The filters of a search. A NULL text is no filter. Lists and maps are given as JSON. */
struct catalog_search {
    const char *tenant;
    bool with_published; /* include other tenants' published checkpoints, and their runs */
    const char *owners, *projects;
    const char *id;       /* the session's or run's id; for checkpoints, the id of their run */
    const char *metadata; /* pairs that must all be in an item's user_metadata */
    int64_t offset, limit;
    bool counts_all;   /* go on after the page, to count all matches */
    const char *after; /* list only what comes after the item with this cursor */

    const char *name_words, *statuses; /* for sessions; a status is "active" or a reason for finishing */
    const char *base_models;           /* for checkpoints */
    int kind;                          /* for checkpoints: an enum checkpoint_kind, or -1 for all */
};

/* The items that a search finds. Their texts last only during the visit, and may be NULL. Times are seconds since
 * 1970, or 0. */
struct listed_session {
    const char *id, *tenant, *project, *display_name, *metadata, *finish_reason, *finish_detail;
    int64_t created, checkpoints, checkpoint_bytes;
    const char *runs, *samplers; /* lists of ids */
};

struct listed_run {
    const char *id, *tenant, *base_model, *metadata;
    int64_t rank, last_request;
};

struct listed_checkpoint {
    const char *cursor, *path, *base_model, *metadata;
    int64_t kind, size, created, expires, is_public;
};

/* A lister calls `visit` for each item of the requested page, newest first, and fails if a visit does. It sets `total`
 * to the number of matches. Without `counts_all`, that is only enough to tell whether any follow the page.
 *
 * A lister holds the database for about a millisecond at a time, and never during a visit. So it does not hold up the
 * journal, and its items are not a snapshot of one moment. */
typedef bool catalog_visitor(void *context, const void *item, struct error *err);
typedef bool catalog_lister(struct store *store, const struct catalog_search *search, catalog_visitor *visit,
                            void *context, int64_t *total, struct error *err);
catalog_lister catalog_sessions, catalog_runs, catalog_checkpoints;

/* These fail with ERROR_NOT_FOUND unless the checkpoint or session is the tenant's own. A lifetime is in seconds
 * from now, and 0 is for ever. */
enum checkpoint_change { CHECKPOINT_DELETE, CHECKPOINT_SET_PUBLIC, CHECKPOINT_SET_LIFETIME };
bool catalog_change_checkpoint(struct store *store, const char *tenant, const char *path, enum checkpoint_change change,
                               int64_t value, struct error *err);
bool catalog_set_project(struct store *store, const char *tenant, const char *session, const char *project,
                         struct error *err);
