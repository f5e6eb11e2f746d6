/* Row chunks of a forest, for the checks of the operations that attend to earlier chunks. */
#pragma once

#include "launcher/selftest/checks/harness.h"

/* Returns trees with forks at awkward places, to be computed in row chunks of that size. */
struct forest forest_to_cut(int chunk_rows);

/* Describes the row chunk that starts at `first_row`. */
const struct batch_description *harness_chunk(struct harness *h, struct forest forest, int first_row);

/* Returns a view of a mask from `first_row` on. */
static inline struct selection_mask selection_rows(struct selection_mask mask, int first_row)
{
    mask.bits = mask.bits ? mask.bits + (size_t)first_row * mask.stride : NULL;
    return mask;
}
