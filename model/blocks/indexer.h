/* The indexer of sparse attention, which chooses the positions that each row attends to (kernels/ops/indexer.h). It is
 * not a block, but a part that an attention block includes. It is frozen, and every rank of a replica has all of it. */
#pragma once

#include "model/block_kind.h"

/* The values are part of a model's fingerprint, so new kinds go at the end. */
enum indexer_kind {
    INDEXER_NONE,
    INDEXER_QSA,   /* Qwen4's, which scores groups of positions */
    INDEXER_DSA,   /* DeepSeek's and GLM-5.3's, which weighs its heads, and reads the queries' latent */
    INDEXER_SHARED /* no indexer, but the selection of the last layer before that `shares` its own */
};

struct indexer_settings {
    enum indexer_kind kind;
    struct indexer_shape shape;
    bool shares; /* later layers use its selection; only one of a model's blocks may say so */
};

/* The rows of a table of settings for a structure's field `indexer`. */
#define INDEXER_SETTINGS(structure)                                                                      \
    SETTING("indexer", structure, indexer.kind), SETTING("index_heads", structure, indexer.shape.heads), \
        SETTING("index_head_size", structure, indexer.shape.size),                                       \
        SETTING("index_group", structure, indexer.shape.group),                                          \
        SETTING("index_budget", structure, indexer.shape.budget), UNHASHED_SETTING(structure, indexer.shares)

/* These read Qwen4's indexer_* keys, and GLM-5.3's index_* keys. `rope` is that of the attention block. */
bool indexer_read_qsa(const json_t *json, const struct rope_settings *rope, struct indexer_settings *out,
                      struct error *err);
bool indexer_read_dsa(const json_t *json, const struct rope_settings *rope, struct indexer_settings *out,
                      struct error *err);

/* Returns the most positions that a row selects, or 0 without an indexer. */
static inline int indexer_max_selected(const struct indexer_settings *settings)
{
    return settings->kind == INDEXER_NONE ? 0 : (settings->shape.budget + 1) * settings->shape.group - 1;
}

/* Adds the indexer to a block that has described the rest of itself: up to six tensors from `first_tensor` on, and its
 * planes after the block's own. `query_inputs` is the width of the `query_input` of indexer_forward. */
void indexer_describe(const struct model_config *config, const struct indexer_settings *settings, int first_tensor,
                      int query_inputs, struct block_spec *out);

/* The indexer of one block in one pass. The block keeps it in its state, and uses only `mask`. */
struct indexer_state {
    struct selection_mask mask; /* has no bits if every row selects all its positions; lasts for the backward pass */
    const struct indexer_settings *settings;
    int first_tensor;
    struct tensor q, k, weights, scores;
    struct tensor carried_k; /* only in a row chunk: where k is copied to be prepared, and later chunks find it */
};

struct indexer_state indexer_allocate(const struct block *block, const struct indexer_settings *settings,
                                      int first_tensor, struct bump_allocator *kept, struct bump_allocator *scratch);

/* Sets the mask. The keys come from the pass's `normed`, and the queries from `query_input`, which in Qwen4 must be the
 * same. Both must have the same bits on every rank. */
void indexer_forward(const struct block *block, const struct indexer_state *state, struct tensor query_input);
