/* A table of n-gram embeddings (model/ngram_hash.h). It may be as large as the rest of the model, and a token needs
 * only a few of its rows. So it is never packed or put on a device: the host reads rows straight from the model's
 * files, which stay mapped. The operating system's page cache then holds one copy for all ranks of a host. With random
 * weights, a row is generated each time it is needed. */
#pragma once

#include "model/files/weights.h"

/* Opens the tables of all layers. Fails unless the files are those that the identity was found for, and unless any
 * constants of the hash that they store are those that follow from the config. It returns NULL on failure. */
struct ngram_tables *ngram_tables_open(const struct weights_source *source, const struct model_identity *identity,
                                       const struct shard *shard, struct error *err);
void ngram_tables_close(struct ngram_tables *tables);

/* Returns false, and logs it, if a file that holds a table has been written to since it was opened. Replacing or
 * deleting the file does no harm. The call is cheap. */
bool ngram_tables_are_intact(const struct ngram_tables *tables);

/* Writes one position's embedding from one table to `out`, as fp32 or bf16. For `tokens`, see ngram_hash_rows. */
void ngram_tables_look_up(const struct ngram_tables *tables, int table, const int32_t tokens[MAX_NGRAM_SIZE],
                          enum dtype dtype, void *out);
