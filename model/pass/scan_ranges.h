/* Cuts a batch's segments into scan ranges: consecutive rows that a recurrent layer scans without stopping. A range
 * ends where a child segment branches off, since the child needs the recurrent state at that position. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/pass/batch.h"

/* Adds the lists of ranges, chunks and trees to `lists`, and returns their description. Its counts are valid even if
 * `lists` has no memory. Of the batch, only the segments, `rows` and `paged` are read. */
struct recurrence scan_ranges_describe(const struct batch *batch, const struct batch_description *description,
                                       struct list_writer *lists);
