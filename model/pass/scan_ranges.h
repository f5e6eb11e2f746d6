/* Cuts a batch's segments into stretches: runs of rows that a recurrent layer scans without a stop. A stretch ends
 * where another segment branches off, since the state must be kept there. */
#pragma once

#include "model/memory/bump_allocator.h"
#include "model/pass/batch.h"

/* The counts are valid even if the lists have no memory. Only the batch's segments are read. */
struct recurrence scan_ranges_describe(const struct batch *batch, const struct batch_description *description,
                                       struct list_writer *lists);
