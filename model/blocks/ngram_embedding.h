/* Adds the embedding of each token's n-grams to the residual streams (kernels/ops/ngrams.h), which transformers calls
 * a per-layer embedding (PLE). It is a join whose sublayer has no other blocks. All of it is frozen, and every rank of
 * a replica has all of it. Its settings are a `struct ngram_settings`. */
#pragma once

#include "model/block_kind.h"

extern const struct block_kind ngram_embedding_block;

/* Adds the block for the layers that ple_layer_ids lists, if there are any. The model must have several streams. */
bool ngram_embedding_add(const json_t *json, struct model_config *config, struct error *err);
