/* Cuts a batch's segments into scan ranges: consecutive rows that a recurrent layer scans without stopping. A range
 * ends where a child segment branches off, since the child needs the recurrent state at that position. It also
 * ends where a row chunk does. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/pass/batch.h"

/* The rows from which a sequence continues in a later row chunk. */
struct scan_cuts {
    int count;
    const int *rows; /* ascending, on the host; NULL while sizes are only being added up */
};

/* Both functions add lists to `lists`, and give valid counts even if that has no memory. Of the batch, they read only
 * the segments, `rows`, `chunk_rows` and `paged`. */

struct scan_cuts scan_ranges_find_cuts(const struct batch *batch, struct list_writer *lists);

/* Describes the ranges, scan chunks and trees of the row chunk that starts at `first_row`, followed by `padding` empty
 * segments. The description counts rows from there. */
struct recurrence scan_ranges_describe(const struct batch *batch, struct scan_cuts cuts, int first_row, int padding,
                                       struct list_writer *lists);
