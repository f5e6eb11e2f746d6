/* A model's shape, and the slice of it that one rank of a replica computes. */
#pragma once

#include "kernels/device.h"

#define MAX_END_TOKENS 16
#define MAX_HEAD_SIZE 512

/* The matrices that LoRA can train. All but the last exist once in each layer. Their order is part of the format of
 * stored adapters. */
enum projection {
    PROJECTION_Q,
    PROJECTION_K,
    PROJECTION_V,
    PROJECTION_O,
    PROJECTION_GATE,
    PROJECTION_UP,
    PROJECTION_DOWN,
    PROJECTION_UNEMBED,
    PROJECTION_COUNT,
};
#define LAYER_PROJECTIONS PROJECTION_UNEMBED

/* What transformers calls them, within a layer or the model. */
extern const char *const projection_modules[PROJECTION_COUNT];

/* Plain data: it may be copied and sent between ranks. */
struct model_config {
    char family[32];
    int layers, hidden_size, mlp_size, vocab_size, context_length;
    int query_heads, key_heads, head_size;
    float norm_epsilon;
    bool tied_embeddings;
    bool head_norms; /* queries and keys are normalized, head by head, before RoPE */
    bool has_bias[PROJECTION_COUNT];
    enum dtype dtype; /* as config.json declares it; each tensor is read in its own */
    float rope_frequencies[MAX_HEAD_SIZE / 2];
    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
};

bool config_equal(const struct model_config *a, const struct model_config *b);

struct range {
    int first, count;
};

/* Part of a projection's matrix. */
struct matrix_slice {
    struct range outputs, inputs;
};

struct slice {
    int rank;
    struct head_shape heads;
    struct matrix_slice projections[PROJECTION_COUNT];
};

/* Heads, MLP columns and the vocabulary are dealt out as evenly as they go. A key head whose queries fall on several
 * ranks is held by each of them. */
struct slice config_slice(const struct model_config *config, int rank, int ranks);

/* The most ranks that still leave each something of every kind. */
int config_most_ranks(const struct model_config *config);

/* The one slice of a replica that has a single rank. */
static inline struct slice config_whole(const struct model_config *config)
{
    return config_slice(config, 0, 1);
}

/* Whether each rank's output is one term of a sum over the replica, rather than some of the columns. */
static inline bool projection_is_summed(enum projection projection)
{
    return projection == PROJECTION_O || projection == PROJECTION_DOWN;
}
