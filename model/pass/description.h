/* Turns a batch into its description: the lists that a pass uploads to the device in one block. See kernels/batch.h. */
#pragma once

#include "model/pass/pass.h"

/* Sets the pass's number of row chunks, and the counts of its unembedding and of the whole batch as its current chunk.
 * They are rounded up if the batch is `padded_for_graph`. */
void description_set_counts(struct pass *pass);

/* These write the lists that are for the whole batch, and then those of each row chunk in turn, which they make the
 * current one. They point the pass at the lists' device addresses. If `lists` has no memory, they only measure.
 *
 * If the batch is `padded_for_graph`, the address of each list depends on the counts alone, so a recorded graph finds
 * the lists of any batch with the same counts. */
void description_write_batch(struct pass *pass, struct list_writer *lists);
void description_write_chunk(struct pass *pass, int index, struct list_writer *lists);
