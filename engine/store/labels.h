/* A label says whose an adapter file is and what it is called, so that the catalog can be rebuilt without the database.
 * It is a JSON object, which docs/formats.md describes.
 *
 * A file carries the label that it was written with. A copy shares its source's file, and a file of format 1 has no
 * label, so each such checkpoint gets a separate label, in the file labels/NUMBER.json. */
#pragma once

#include "engine/store/database.h"
#include "engine/store/records.h"

#define LABELS_FOLDER "labels"

/* These numbers are stored in the database. */
enum label_place { LABEL_MISSING = 0, LABEL_IN_FILE = 1, LABEL_SEPARATE = 2 };

/* Makes the label of a new file, within a transaction. `checkpoint` is NULL for a snapshot or an ephemeral sampler. */
void labels_compose(struct database *database, const struct run_record *run, const struct checkpoint_record *checkpoint,
                    const char *file, struct buffer *out);

/* Appends a label, with its terminating zero, for each checkpoint that can still be read in a damaged database of
 * format 1, which is the only record of their names. It appends nothing for other formats. */
void labels_salvage(struct database *database, struct buffer *out);

/* Marks the checkpoints whose separate labels have gone as lacking one. */
void labels_find_lost(struct store *store);

/* Writes a separate label for each checkpoint that lacks one. After a failure, the next call tries again. */
void labels_write_missing(struct store *store);
