/* Notices a database that has lost acknowledged work: one that is missing, empty or an older copy, or whose write-ahead
 * log is missing or damaged. SQLite would open most of those without complaint, as they were at an earlier time.
 *
 * A database has a random id, and counts its synced commits. Both are also recorded outside it:
 *
 *   - in the file `commits`, which is overwritten after each commit and before the commit is acknowledged;
 *   - in the label of each adapter file.
 *
 * A database with fewer commits than either record has lost work. The file is not synced, so after a power loss it may
 * lag behind the database. That does no harm, since only a record that is ahead counts. */
#pragma once

#include "engine/store/database.h"

#define HISTORY_FILE "commits"

struct history {
    char id[17]; /* empty for a database from before format 2 */
    int64_t commits;
    int file; /* the descriptor of `commits`, or -1 */
};

enum database_condition {
    CONDITION_UNKNOWN,  /* the database could not be examined, or has a newer format */
    CONDITION_WHOLE,    /* this includes a new state directory, which has no database yet */
    CONDITION_BEHIND,   /* it can be read, but has lost work */
    CONDITION_UNUSABLE, /* it is missing, empty or damaged */
};

/* Opens the database at `path`, which is that of the state directory or a copy of it, and compares it with the
 * directory's other files. It changes nothing. Unless the result is CONDITION_WHOLE, `err` says what is wrong. The
 * caller closes `*out`, which may be NULL. */
enum database_condition history_open_database(const char *directory, const char *path, struct database **out,
                                              struct error *err);

/* Writes the file `commits` for a migrated database, and keeps it up to date until history_close. */
bool history_start(struct history *history, const char *directory, struct database *database, struct error *err);
void history_close(struct history *history);
