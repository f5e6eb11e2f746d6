/* A batch's segments as a recurrence sees them: cut into scan ranges where children branch off, since the state must be
 * kept there. */
#pragma once

#include "model/pass/batch.h"
#include "model/pass/carver.h"

/* The counts are valid even if the lists have no memory. Only the batch's segments are read. */
struct recurrence stretches_describe(const struct batch *batch, const struct batch_description *description,
                                     struct list_writer *lists);
