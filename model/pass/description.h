/* Turns a batch into its description: the lists that a pass uploads to the device in one block. See kernels/batch.h. */
#pragma once

#include "model/pass/pass.h"

/* Sets the counts in the pass's description, LoRA spans and unembedding. They are rounded up if the batch is
 * `padded_for_graph`. */
void description_set_counts(struct pass *pass);

/* Writes the lists, points the pass at their device addresses, and returns their size in bytes. If `lists` has no
 * memory, it only measures. If the batch is `padded_for_graph`, the address of each list depends on the counts alone,
 * so a recorded graph finds the lists of any batch with the same counts. */
size_t description_write(struct pass *pass, struct list_writer *lists);
