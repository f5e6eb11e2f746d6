/* A model's architecture, and the shard of it that one rank of a replica computes under tensor parallelism. */
#pragma once

#include "kernels/device.h"

#define MAX_END_TOKENS 16
#define MAX_HEAD_SIZE 512

#define MAX_LAYERS 1024

/* The blocks that layers are made of. A layer has two sublayers. The first is attention or Gated DeltaNet ("delta").
 * The second is an MLP, routed experts, or routed experts with a shared expert. The values are part of a model's
 * fingerprint, so new blocks go at the end. */
enum block {
    BLOCK_ATTENTION,
    BLOCK_DELTA,
    BLOCK_MLP,
    BLOCK_SHARED_EXPERT,
    BLOCK_EXPERTS,
    BLOCK_OUTPUT, /* the final norm and unembedding, treated as an extra layer after the last */
};

/* The weight matrices of the blocks. Stored adapters follow this order, and the values seed an adapter's
 * initialization, so new projections go at the end. */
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
    PROJECTION_SHARED_SCALE, /* one output, whose sigmoid scales the shared expert's output */
    PROJECTION_EXPERT_GATE,
    PROJECTION_EXPERT_UP,
    PROJECTION_EXPERT_DOWN,
    PROJECTION_ROUTER,
    PROJECTION_UNEMBED,
    PROJECTION_COUNT,
};

/* What is true of a projection in every model.
 *
 * Projections that read the same input are fused into one call, as q, k and v are. They are consecutive in the enum,
 * and functions refer to a fused set by its first projection. A projection that is fused with no other is a set of
 * one. */
extern const struct projection_kind {
    const char *module; /* its name in an exported PEFT adapter */
    enum block block;
    bool frozen;       /* LoRA never trains it */
    bool row_parallel; /* each rank computes one term of its output, so the replica must sum them */
    bool per_expert;   /* each routed expert has a matrix of its own */
    bool fused;        /* it is fused with the projection before it */
    bool fp32_output;  /* its output is fp32 on every device */
    /* The safetensors tensor that holds the weights, or NULL for MODULE.weight. Projections that name the same tensor
     * are stacked in it in the order of the enum. */
    const char *tensor;
} projection_kinds[PROJECTION_COUNT];

/* Returns the number of projections in the fused set that begins with `first`. */
int projection_fused_count(enum projection first);

/* The values are part of a model's fingerprint, so new kinds go at the end. */
enum rope_scaling { ROPE_UNSCALED, ROPE_LINEAR, ROPE_LLAMA3 };

/* All that RoPE's frequencies depend on, besides their number. What the kind of scaling does not use is 0. */
struct rope_settings {
    float base;
    enum rope_scaling scaling;
    double factor, low_factor, high_factor, original_length;
};

/* A model's architecture. It holds no pointers, so it may be copied and sent between ranks. Each field needs a row in
 * model/files/settings_hash.c, which says whether it is part of the model's fingerprint. */
struct model_config { /* NOLINT(clang-analyzer-optin.performance.Padding): configs are few */
    char family[32];
    int layers, hidden_size, vocab_size, context_length;
    uint8_t blocks[MAX_LAYERS + 1]; /* for each layer, bit 1 << block for each of its blocks */
    float norm_epsilon;
    bool zero_centered_norms; /* RMSNorm multiplies by 1 + the stored weight */
    bool tied_embeddings;
    bool has_bias[PROJECTION_COUNT];
    enum dtype dtype; /* as config.json declares it; each tensor is read in its own */

    /* Attention. RoPE rotates the first `rope_size` elements of each head. */
    int query_heads, key_heads, head_size, rope_size;
    bool head_norms;      /* queries and keys are normalized, head by head, before RoPE */
    bool gated_attention; /* each query is followed by a gate for its head's output */
    struct rope_settings rope;
    float rope_frequencies[MAX_HEAD_SIZE / 2];

    /* Gated DeltaNet. `delta_heads` counts the value heads, and is 0 in a model without such layers. */
    int delta_heads, delta_key_heads, delta_key_size, delta_value_size;

    int mlp_size; /* the intermediate size of the MLP, or of the shared expert */
    int experts, experts_per_token, expert_size;
    bool normalized_routing; /* the weights of a token's experts are scaled to sum to 1 */

    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
};

/* Returns whether a layer has the block. Layer `config->layers` has BLOCK_OUTPUT alone. */
static inline bool config_has(const struct model_config *config, int layer, enum block block)
{
    return config->blocks[layer] >> block & 1;
}

/* Returns how many of the layers [0, end) have the block. */
int config_count(const struct model_config *config, enum block block, int end);

/* Returns the index of the first layer that has the same blocks as `layer`. */
int config_first_like(const struct model_config *config, int layer);

bool config_equal(const struct model_config *a, const struct model_config *b);

struct range {
    int first, count;
};

/* The rows (outputs) and columns (inputs) of a weight matrix that one rank holds. */
struct matrix_shard {
    struct range outputs, inputs;
};

/* What one rank of a replica holds of the model. */
struct shard {
    int rank, ranks;
    struct head_shape heads, delta_heads;
    struct range experts;
    struct matrix_shard projections[PROJECTION_COUNT];
};

/* Returns the shard of one rank among `ranks`. Heads, MLP columns, experts and the vocabulary are split as evenly as
 * possible. If the query heads that share a key head fall on several ranks, each of those ranks holds the key head. */
struct shard config_shard(const struct model_config *config, int rank, int ranks);

/* Returns the largest replica size at which every rank still gets some of everything that is split. */
int config_max_ranks(const struct model_config *config);

/* Returns the whole model as a shard, which is what a replica of one rank holds. */
static inline struct shard config_unsharded(const struct model_config *config)
{
    return config_shard(config, 0, 1);
}
