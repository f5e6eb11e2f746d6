/* Examines a state directory that no server is using, for `tinkerd check` and `tinkerd recover`. Both work on a copy of
 * the database, because merely opening one can change its files. */
#pragma once

#include "base/buffer.h"
#include "engine/store/history.h"
#include "engine/store/records.h"

struct examination {
    /* Its database is the copy, in the newest format. If the original is unusable, it is a new and empty one. */
    struct store *store;
    enum database_condition condition;
    struct error finding;          /* what is wrong with the original, unless it is whole */
    char folder[PATH_MAX];         /* holds the copy */
    struct buffer salvaged_labels; /* what labels_salvage could read of an unusable original */
};

/* Makes the copy in a new folder under `scratch`. Close the examination even if this fails. */
bool examination_open(struct examination *examination, const char *directory, const char *scratch, struct error *err);
void examination_close(struct examination *examination);

/* Copies the original database and its log, as far as they exist, into a folder. */
bool examination_copy_original(const struct examination *examination, const char *folder, struct error *err);

/* Appends a struct run_record for each run that has not ended and is not held back. */
bool examination_list_runs(struct examination *examination, struct buffer *runs, struct error *err);

/* Reads the run's whole journal, as a replay would. If that finds damage, it sets `damaged` and describes it in `err`,
 * but still succeeds. */
bool examination_read_journal(struct examination *examination, int64_t run, bool *damaged, struct error *err);
