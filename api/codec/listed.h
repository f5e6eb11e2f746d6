/* Sessions, runs and checkpoints as the SDK lists them, and the searches for them. */
#pragma once

#include "engine/store/catalog.h"

#include <jansson.h>

/* Each takes a struct listed_... and gives NULL if memory runs out. */
typedef json_t *listed_encoder(const void *item);
listed_encoder listed_session_id, listed_session_details, listed_session_summary, listed_run, listed_checkpoint;

/* A query with limit, offset, access_scope and project_id. */
bool search_decode_query(const json_t *query, struct arena *arena, struct search *search, struct error *err);

/* The body of a search for sessions or checkpoints. */
bool search_decode(const json_t *body, struct arena *arena, struct search *search, struct error *err);
