/* Looks up the embeddings of a batch's n-grams. Their tables stay on the host (model/files/ngram_table.h), so the
 * embeddings reach the device as one more list of the batch's description. */
#pragma once

#include "model/pass/pass.h"

/* Adds the list, and returns it as activations on the device: the current row chunk's rows for each of the stage's
 * tables. If `lists` has no memory, it only measures. */
struct tensor ngram_embeddings_describe(const struct pass *pass, struct list_writer *lists);
