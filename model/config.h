/* A model's shape, and the slice of it that one rank of a replica computes. */
#pragma once

#include "kernels/device.h"

#define MAX_END_TOKENS 16
#define MAX_HEAD_SIZE 512

#define MAX_LAYERS 1024

/* What a layer is made of. It has one of the first two, which mix positions, and some of the next three. */
enum block {
    BLOCK_ATTENTION,
    BLOCK_DELTA,
    BLOCK_MLP,
    BLOCK_SHARED_EXPERT,
    BLOCK_EXPERTS,
    BLOCK_OUTPUT, /* it counts as the one block of a layer after the last */
};

/* The order is part of the format of stored adapters, and the numbers seed them. New ones go at the end. */
enum projection {
    PROJECTION_Q,
    PROJECTION_K,
    PROJECTION_V,
    PROJECTION_O,
    PROJECTION_DELTA_Q,
    PROJECTION_DELTA_K,
    PROJECTION_DELTA_V,
    PROJECTION_DELTA_Z,
    PROJECTION_DELTA_OUT,
    PROJECTION_DELTA_A,
    PROJECTION_DELTA_B,
    PROJECTION_GATE,
    PROJECTION_UP,
    PROJECTION_DOWN,
    PROJECTION_SHARED_GATE,
    PROJECTION_SHARED_UP,
    PROJECTION_SHARED_DOWN,
    PROJECTION_SHARED_SCALE,
    PROJECTION_EXPERT_GATE,
    PROJECTION_EXPERT_UP,
    PROJECTION_EXPERT_DOWN,
    PROJECTION_ROUTER,
    PROJECTION_UNEMBED,
    PROJECTION_COUNT,
};

extern const struct projection_kind {
    const char *module; /* what an exported adapter calls it */
    enum block block;
    bool frozen;       /* LoRA leaves it alone */
    bool row_parallel; /* its output joins the residual stream, as one term of a sum over the replica */
    bool per_expert;
    bool fused;         /* it has the input of the one before it, and they are computed in one call */
    bool fp32_output;   /* its output is fp32 on every device */
    const char *tensor; /* where the model's files have it, after any earlier ones there; if NULL, MODULE.weight */
} projection_kinds[PROJECTION_COUNT];

/* How many projections the group that begins with this one has. */
int projection_fused_count(enum projection first);

/* Plain data: it may be copied and sent between ranks. */
struct model_config { /* NOLINT(clang-analyzer-optin.performance.Padding): there are few, so meaning orders it */
    char family[32];
    int layers, hidden_size, vocab_size, context_length;
    uint8_t blocks[MAX_LAYERS + 1]; /* each layer's, as bits */
    float norm_epsilon;
    bool zero_centered_norms; /* their weights are stored less 1 */
    bool tied_embeddings;
    bool has_bias[PROJECTION_COUNT];
    enum dtype dtype; /* as config.json declares it; each tensor is read in its own */

    int query_heads, key_heads, head_size, rope_size;
    bool head_norms;      /* queries and keys are normalized, head by head, before RoPE */
    bool gated_attention; /* each query is followed by a gate for its head's output */
    float rope_frequencies[MAX_HEAD_SIZE / 2];

    int delta_heads, delta_key_heads, delta_key_size, delta_value_size;

    int mlp_size; /* or the shared expert's */
    int experts, experts_per_token, expert_size;
    bool normalized_routing;

    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
};

static inline bool config_has(const struct model_config *config, int layer, enum block block)
{
    return config->blocks[layer] >> block & 1;
}

/* How many layers before `end` have the block. */
int config_count(const struct model_config *config, enum block block, int end);

/* The first layer that is made of the same blocks as this one. */
int config_first_like(const struct model_config *config, int layer);

bool config_equal(const struct model_config *a, const struct model_config *b);

struct range {
    int first, count;
};

/* Part of a projection's matrix. */
struct matrix_shard {
    struct range outputs, inputs;
};

struct shard {
    int rank, ranks;
    struct head_shape heads, delta_heads;
    struct range experts;
    struct matrix_shard projections[PROJECTION_COUNT];
};

/* Heads, MLP columns, experts and the vocabulary are dealt out as evenly as they go. A key head whose queries fall on
 * several ranks is held by each of them. */
struct shard config_shard(const struct model_config *config, int rank, int ranks);

/* The most ranks that still leave each something of every kind. */
int config_most_ranks(const struct model_config *config);

/* The one slice of a replica that has a single rank. */
static inline struct shard config_unsharded(const struct model_config *config)
{
    return config_shard(config, 0, 1);
}
