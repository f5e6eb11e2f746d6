/* Remembers that the journal lacks a part of a run's step, because the disk would not take the request.
 *
 * The next entry that the run stores is preceded by an ENTRY_LOST_GRADIENT or ENTRY_LOST_STEP that says so. Until then
 * the fact has to survive a restart, on a disk that is probably full. It is therefore kept in the name of an empty
 * file, unstored/RUN-ENTRY.KIND, where RUN is the run's number and ENTRY is its last entry at the time. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

#define UNSTORED_FOLDER "unstored"

/* In the order in which their entries go into the journal. */
enum unstored_kind { UNSTORED_GRADIENT, UNSTORED_STEP, UNSTORED_KINDS };

/* What one run has failed to store since its last entry. A zeroed structure means nothing. */
struct unstored {
    bool happened[UNSTORED_KINDS];
    int64_t marked_after[UNSTORED_KINDS]; /* the ENTRY in the name of the file, or 0 if there is no file */
};

/* Notes in memory that a request was not stored. */
void unstored_add(struct unstored *unstored, enum unstored_kind kind);

/* Makes the run's notes survive a restart. */
bool unstored_save(struct store *store, int64_t run, struct unstored *unstored, struct error *err);

/* Call once the journal has the entries that stand for the unstored requests. */
void unstored_clear(struct store *store, int64_t run, struct unstored *unstored);

/* Reads the notes of an earlier start. `find` returns the structure of the run with that id, or NULL. */
bool unstored_load(struct store *store, struct unstored *(*find)(void *context, const char *run), void *context,
                   struct error *err);
