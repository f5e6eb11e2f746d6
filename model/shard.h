/* What a block says about itself: its tensors, how they are split among the ranks of a replica, and what it caches when
 * sampling. Loading, memory estimates, the KV cache, and the adapter's layout and export all derive from this. */
#pragma once

#include "kernels/device.h"
#include "model/config.h"
#include "model/ngram_hash.h"
#include "model/rope.h"

#define MAX_BLOCK_TENSORS 24

struct range {
    int first, count;
};

static inline int range_end(struct range range)
{
    return range.first + range.count;
}

/* The rows (outputs) and columns (inputs) of a weight matrix that one rank holds. */
struct matrix_shard {
    struct range outputs, inputs;
};

/* Which of a client's switches puts LoRA factors on a projection. */
enum lora_group { LORA_FROZEN, LORA_ATTENTION, LORA_MLP, LORA_UNEMBED };

/* With random weights, a tensor's elements are uniform within `amplitude` of `centre`. */
struct distribution {
    float centre, amplitude;
};

#define RANDOM_BIASES ((struct distribution){0, 0.25F})

/* A stored tensor in which several of a block's tensors lie one above the other. If they are the matrices of experts or
 * of heads, it has that whole stack once for each expert or head. */
struct stack {
    const char *name;    /* within the block's module; NULL if the tensor is stored alone */
    int first_row, rows; /* where this tensor starts, and the rows of the stack */
    bool interleaved;    /* this tensor has every second row, from `first_row` on */
    bool inputs_first;   /* unless it is quantized, each expert's stack is stored transposed, as [inputs][rows] */
};

/* One entry of a block's tensor list. It is either a projection, whose matrix is packed for the device's matrix
 * products, or a "vector": any small tensor, which is loaded as plain fp32. */
struct tensor_spec {
    /* Within the block's module, a projection is stored as NAME.weight and NAME.bias, and a vector as NAME. An exported
     * adapter uses the same name. It is NULL for an entry that the block does not have with its settings. */
    const char *name;
    bool is_vector;
    int outputs, inputs;       /* of the whole tensor; `outputs` is 0 if it has one dimension */
    struct matrix_shard shard; /* this rank's part; of a tensor with one dimension, `outputs` is {0, 1} */
    struct stack stack;

    /* Only for a vector. */
    struct distribution random;
    float addend; /* loading adds it to each element */

    /* Only for a projection. Those that read the same input are consecutive in the list, and are fused into one call,
     * as q, k and v are. Functions refer to a fused set by its first projection, which may be its only one. */
    enum lora_group lora;
    bool fused;        /* it is fused with the projection before it */
    bool row_parallel; /* each rank computes one term of its output, so the stage must sum them */
    bool fp32_output;  /* its output is fp32 on every device */
    bool has_bias;

    /* Only for a projection of which each routed expert has a matrix of its own. Its biases are stored as STACK_bias
     * [experts][rows of the stack], and are loaded as [local experts][outputs] on every rank. */
    int experts, experts_per_token;
    struct range local_experts;
    const char *expert_name; /* files without the stack store the matrices as experts.INDEX.EXPERT_NAME.weight */

    /* Only for a frozen projection of which each head has a matrix of [outputs][inputs], in a stack such as
     * "kv_b_proj.weight". The local heads' matrices are `expert_stride` apart, and are never left quantized. The block
     * makes its own calls with them. */
    int heads;
    struct range local_heads;
    bool transposed; /* the stack has `inputs` rows of `outputs` columns for the matrix */
};

/* What a block keeps of each sequence when sampling, on this rank. */
struct cache_spec {
    int planes, plane_width; /* of each page of the KV cache: see struct kv_layout; the width is in elements */
    int attention_work;      /* the multiply-adds with which a row attends to one position */
    size_t state_floats;     /* of its recurrent state; a multiple of 16 */
    int window;              /* a row attends only to this many last positions, its own included; 0 for all */
};

struct block_spec {
    struct tensor_spec tensors[MAX_BLOCK_TENSORS];
    struct cache_spec cache;
    struct rope_settings rope; /* the pass computes the angles for it, unless its size is 0 */
    int max_ranks;             /* the most ranks that can each get some of all it splits; 0 if it splits nothing */
    bool shares_selection;     /* later layers use its selection mask: see pass_shared_selection */
    bool borrows_selection;    /* it uses the mask of an earlier layer */

    /* Unless its size is 0, each layer with the block has a table, in which the pass looks up every row's n-grams. Only
     * one of a model's blocks may have tables. */
    struct ngram_settings ngrams;

    /* config_shard sets these. */
    int tensor_count; /* one more than the index of its last tensor */
    int first_slot;   /* see shard_slot */
};

/* Which rank of a stage a block is described for. */
struct split {
    int rank, ranks;
};

/* What one rank of a replica holds of the model. The replica's ranks form pipeline stages of equal size, each with some
 * of the layers (stages.h). The ranks of a stage split those layers' tensors, which is tensor parallelism. */
struct shard {
    int rank, ranks; /* within the stage */
    int stage, stages;
    struct range layers; /* of the stage; the last stage also has the output layer */
    struct range vocabulary;
    int slots_per_layer;
    struct block_spec blocks[MAX_BLOCKS]; /* in the order of the config's */
};

/* Returns the shard of one of a replica's `ranks`, which go stage after stage. `stages` must divide `ranks`. */
struct shard config_shard(const struct model_config *config, int rank, int ranks, int stages);

static inline bool shard_is_last_stage(const struct shard *shard)
{
    return shard->stage == shard->stages - 1;
}

/* Returns how many training passes the stage has begun and not finished when the pipeline is full. */
static inline int shard_passes_in_flight(const struct shard *shard)
{
    return shard->stages - shard->stage;
}

/* Returns whether the rank holds its part of the embedding. A tied one is also the last stage's LM head. */
static inline bool shard_has_embedding(const struct model_config *config, const struct shard *shard)
{
    return shard->stage == 0 || (config->tied_embeddings && shard_is_last_stage(shard));
}

/* Returns how many of the stage's layers before `end` have the block. The output layer does not count. */
int shard_count_layers(const struct model_config *config, const struct shard *shard, int block, int end);

/* Returns the whole model as a shard, which is what a replica of one rank holds. */
static inline struct shard config_unsharded(const struct model_config *config)
{
    return config_shard(config, 0, 1, 1);
}

/* Returns the largest size of a stage at which every rank still gets some of everything that is split. */
int config_max_ranks(const struct model_config *config);

/* Returns the longest context that the RoPE of any block has been scaled for, or 0 if none says. */
int config_rope_context(const struct model_config *config);

/* Every tensor of every layer has a "slot", which is its index in the arrays of weights and of LoRA factors. Slots do
 * not depend on the rank, and those of a block that a layer lacks are unused. */
static inline int shard_slot(const struct shard *shard, int layer, int block, int tensor)
{
    return layer * shard->slots_per_layer + shard->blocks[block].first_slot + tensor;
}

static inline size_t shard_slot_count(const struct model_config *config, const struct shard *shard)
{
    return (size_t)(config->layers + 1) * (size_t)shard->slots_per_layer;
}

/* A position in the list of the stage's tensors, which goes by layer, then by block. It is zeroed to start. */
struct tensor_cursor {
    int layer, block, index, slot;
    const struct tensor_spec *spec; /* points into the shard */
};

/* Advances to the next tensor, or returns false after the last. */
bool shard_next_tensor(const struct model_config *config, const struct shard *shard, struct tensor_cursor *cursor);

/* Returns the sums of what the blocks before `block` of `layer`, and those of the stage's earlier layers, cache. Blocks
 * with a sliding window have pages of their own, so only the planes of those that are like `block` in this count. The
 * plane width is the largest of any block, since all planes have one size. */
struct cache_spec shard_cache_before(const struct model_config *config, const struct shard *shard, int layer,
                                     int block);

/* These return such sums for the whole stage: with the planes of the blocks without a window, and of those with one.
 * The second also has the longest window of any stage. */
struct cache_spec shard_cache(const struct model_config *config, const struct shard *shard);
struct cache_spec shard_window_cache(const struct model_config *config, const struct shard *shard);

/* Returns the block that has tables of n-grams, or -1. */
int shard_ngram_block(const struct model_config *config, const struct shard *shard);

/* Returns the number of projections in the fused set that begins with `first`. */
int tensor_spec_fused_count(const struct block_spec *block, int first);

/* Returns the multiply-adds that the whole tensor costs for one token. */
static inline int64_t tensor_spec_work(const struct tensor_spec *spec)
{
    return spec->is_vector ? 0
                           : (int64_t)spec->outputs * spec->inputs * (spec->experts > 0 ? spec->experts_per_token : 1);
}

/* Returns the experts or heads whose matrices the rank holds, or else {0, 1}. */
static inline struct range tensor_spec_local_copies(const struct tensor_spec *spec)
{
    return spec->experts > 0 ? spec->local_experts : spec->heads > 0 ? spec->local_heads : (struct range){0, 1};
}

/* Returns whether the tensor stays quantized in memory if it is in the files. The others are widened when they are
 * loaded: vectors, the matrices of heads, and routers, which are frozen projections with an fp32 output. */
static inline bool tensor_spec_keeps_format(const struct tensor_spec *spec)
{
    return !spec->is_vector && spec->heads == 0 && !(spec->fp32_output && spec->lora == LORA_FROZEN);
}

/* Returns whether the tensor is the first of a fused set of projections that are not those of experts or heads. */
static inline bool tensor_spec_begins_dense_set(const struct tensor_spec *spec)
{
    return spec->name && !spec->is_vector && !spec->fused && spec->experts == 0 && spec->heads == 0;
}

/* The rest of this file is for blocks that describe themselves. */

static inline struct range range_whole(int count)
{
    return (struct range){0, count};
}

static inline struct range range_scale(struct range range, int factor)
{
    return (struct range){range.first * factor, range.count * factor};
}

/* Returns the rank's part of `total` things, which are split as evenly as possible. */
struct range split_range(struct split split, int total);

/* A rank's query heads, and the key heads that they use. If the query heads that share a key head fall on several
 * ranks, each of those ranks holds the key head. */
struct head_split {
    struct range queries, keys;
    struct head_shape shape;
};

struct head_split split_heads(struct split split, int query_heads, int key_heads, int size);

/* A projection of which the rank computes the outputs in `part`, from all inputs. */
struct tensor_spec column_parallel(const char *name, enum lora_group lora, int outputs, int inputs, struct range part);

/* A projection of which the rank computes the term that comes from the inputs in `part`. */
struct tensor_spec row_parallel(const char *name, enum lora_group lora, int outputs, int inputs, struct range part);

/* A frozen projection of which every rank computes all outputs. */
static inline struct tensor_spec replicated(const char *name, int outputs, int inputs)
{
    return column_parallel(name, LORA_FROZEN, outputs, inputs, range_whole(outputs));
}

/* A tensor of one dimension, of which the rank holds `part`. */
struct tensor_spec vector_spec(const char *name, int size, struct range part, struct distribution random);

/* The weights of an RMS norm, of which the rank holds all. A zero-centered norm's are stored minus 1. */
struct tensor_spec norm_spec(const char *name, int size, bool zero_centered);

/* Returns the distribution with which a sum of `terms` products of weights and inputs of variance 1 has variance 1. */
struct distribution distribution_for_sum(double terms);
