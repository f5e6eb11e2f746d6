/* What a tenant can look up and change about sessions, runs and checkpoints, past ones included. */
#pragma once

#include "engine/store/records.h"

/* Texts that are NULL ask for nothing. Lists and maps are JSON. */
struct search {
    const char *tenant;
    bool with_published; /* other tenants' published checkpoints, and their runs */
    const char *owners, *projects;
    const char *id;       /* of the session or run; for checkpoints, of their run */
    const char *metadata; /* pairs that must all be in its user_metadata */
    int64_t offset, limit;
    const char *after; /* the cursor of an item */

    const char *name_words, *statuses; /* sessions: "active", or how they finished */
    const char *base_models;           /* checkpoints */
    int kind;                          /* likewise; -1 for all */
};

/* The texts of these last only during the visit, and may be NULL. Times are seconds since 1970, or 0. */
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

/* Each visits a page of what it finds, newest first, and gives how many there are in all. */
typedef void catalog_visitor(void *context, const void *item);
typedef bool catalog_lister(struct store *store, const struct search *search, catalog_visitor *visit, void *context,
                            int64_t *total, struct error *err);
catalog_lister catalog_sessions, catalog_runs, catalog_checkpoints;

/* These fail with ERROR_NOT_FOUND unless it is the tenant's own. A lifetime counts from now, and 0 is for ever. */
enum checkpoint_change { CHECKPOINT_DELETE, CHECKPOINT_SET_PUBLIC, CHECKPOINT_SET_LIFETIME };
bool catalog_change_checkpoint(struct store *store, const char *tenant, const char *path, enum checkpoint_change change,
                               int64_t value, struct error *err);
bool catalog_set_project(struct store *store, const char *tenant, const char *session, const char *project,
                         struct error *err);
