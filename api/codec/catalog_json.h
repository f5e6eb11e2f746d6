/* The JSON side of engine/store/catalog.h: encodes sessions, runs and checkpoints as the SDK lists them, and parses
 * the searches for them. */
#pragma once

#include "engine/store/catalog.h"

#include <jansson.h>

/* An encoder takes a pointer to the catalog's struct for a session, a run or a checkpoint, and returns NULL if memory
 * runs out. A session summary and a checkpoint have an extra member, "cursor", which the caller removes. */
typedef json_t *catalog_encoder(const void *item);
catalog_encoder catalog_json_session_id, catalog_json_session_details, catalog_json_session_summary, catalog_json_run,
    catalog_json_checkpoint;

/* Returns whether the SDK knows this reason for finishing a session. */
bool catalog_json_is_client_reason(const char *reason);

/* Reads limit, offset, access_scope and project_id from a URL's query into `search`. */
bool catalog_json_parse_query(const json_t *query, struct arena *arena, struct catalog_search *search,
                              struct error *err);

/* Reads the body of a search for sessions or checkpoints. The strings in `search` point into `body` or the arena. */
bool catalog_json_parse_search(const json_t *body, struct arena *arena, struct catalog_search *search,
                               struct error *err);
