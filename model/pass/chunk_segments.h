/* Cuts the segments of a row chunk out of a batch's prefix trees. kernels/batch.h describes the result. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/pass/batch.h"

/* Describes the chunk of `chunk->rows` rows from `first_row` on: sets its counts and bounds, its segments and its map
 * from rows to segments. The counts and bounds are set even if `lists` has no memory. */
void chunk_segments_describe(const struct batch *batch, int first_row, struct batch_description *chunk,
                             struct list_writer *lists);
