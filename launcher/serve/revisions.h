/* Pins each group's hub model to a commit, so that a restart serves the same weights wherever the hub's branches, or
 * the cache's record of them, have moved.
 *
 * The pins are in revisions.json in the state directory. It is not part of the database, so that it outlives a lost
 * one. It is {"pins": [{"group", "model", "revision", "commit"}, ...]}, newest last, and `revision` is the --revision
 * that led to the commit, or "". Only the head calls these functions. */
#pragma once

#include "launcher/serve/rank.h"

/* Sets the commit in the location of each group that has a pin which agrees with its --revision. */
bool revisions_recall(struct rank *rank, struct error *err);

/* Pins the commits of the groups' locations. Call it once the models have loaded, so that a mistaken --revision does
 * not replace a pin. */
bool revisions_pin(const struct rank *rank, struct error *err);
