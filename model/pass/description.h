/* Turns a batch into the one block of lists that its pass uploads: see kernels/batch.h. */
#pragma once

#include "model/pass/pass.h"

/* Sets the numbers of the pass's description, spans and unembedding. Those of a replayable batch are rounded up. */
void description_count(struct pass *pass);

/* Adds the lists, points the pass at them, and returns their size in bytes. In a replayable batch, where each list
 * starts depends on the numbers alone. */
size_t description_write(struct pass *pass, struct list_writer *lists);
