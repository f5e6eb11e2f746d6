/* A model's architecture: its sizes, and the blocks that its layers are made of.
 *
 * A model has one list of blocks, in the order in which they run, and each layer has some of them. Qwen3-MoE's list is
 *
 *     norm, attention, norm, MLP, experts, norm, output
 *
 * where a layer has either the MLP or the experts. The last two blocks belong to an extra layer after the last, the
 * "output layer". A family (family.h) makes the list from config.json, and block_kind.h says what a block is. */
#pragma once

#include "base/error.h"
#include "kernels/format.h"
#include "model/vision_config.h"

#define MAX_END_TOKENS 16
#define MAX_LAYERS 1024
#define MAX_BLOCKS 16
#define MAX_SETTINGS_SIZE 256

struct block_kind;

/* A set of layers, which may include the output layer. */
struct layer_set {
    uint64_t bits[MAX_LAYERS / 64 + 1];
};

static inline bool layer_set_has(const struct layer_set *set, int layer)
{
    return set->bits[layer / 64] >> layer % 64 & 1;
}

static inline void layer_set_add(struct layer_set *set, int layer)
{
    set->bits[layer / 64] |= (uint64_t)1 << layer % 64;
}

/* Returns how many of the layers [0, end) are in the set. */
int layer_set_count(const struct layer_set *set, int end);

/* One entry of a model's list of blocks. */
struct block_config {
    int kind;                /* an index into block_kinds */
    char module[48];         /* the block's name within a layer in the model's files, such as "self_attn" */
    char adapter_module[48]; /* its name in an exported adapter, which is mostly the same */
    struct layer_set layers; /* the layers that have the block */
    _Alignas(double) char settings[MAX_SETTINGS_SIZE]; /* the kind's own structure of settings */
};

/* What config.json says about quantized weights: all zeros if it has none. The files decide which tensors are
 * quantized, and this predicts it, for memory estimates and for random weights. */
struct quantization_config {
    enum format format;
    enum scale_type scale_type;
    int block_rows, block_columns;       /* the weights that share a scale */
    uint64_t tensors[MAX_BLOCKS];        /* for each block, the bit 1 << index for each tensor that stays quantized */
    struct layer_set layers[MAX_BLOCKS]; /* for each block, the layers in which those tensors are quantized */
};

/* It holds no pointers, so it may be copied and sent between ranks. Each field needs a row in
 * model/files/settings_hash.c, which says whether it is part of the model's fingerprint. */
struct model_config { /* NOLINT(clang-analyzer-optin.performance.Padding): configs are few */
    int family;       /* see family_of */
    int layers, hidden_size, vocab_size, context_length;
    int streams; /* the number of residual streams if there are several, and otherwise 0 */
    float norm_epsilon;
    float embedding_scale;    /* multiplies the embeddings, but not a tied head; 0 means 1 */
    bool zero_centered_norms; /* RMSNorm multiplies by 1 + the stored weight */
    bool tied_embeddings;
    enum dtype dtype; /* as config.json declares it; each tensor is read in its own */
    struct quantization_config quantization;

    int block_count;
    struct block_config blocks[MAX_BLOCKS + 1]; /* the last is used only by a config that is then refused */

    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;

    struct vision_config vision; /* must come last */
};

/* Returns the width of the residual stream, or of all streams side by side. */
static inline int config_stream_width(const struct model_config *config)
{
    return config->hidden_size * (config->streams > 0 ? config->streams : 1);
}

/* Returns all layers but the output layer. */
struct layer_set config_all_layers(const struct model_config *config);

/* Returns the layers that are not in `set`, without the output layer. */
struct layer_set config_other_layers(const struct model_config *config, struct layer_set set);

struct layer_set config_output_layer(const struct model_config *config);

/* Appends a block to the list, and returns it. `settings` is the kind's structure, or NULL for all zeros. Only the
 * fields that the kind's table of settings lists are copied. */
struct block_config *config_add_block(struct model_config *config, const struct block_kind *kind, const char *module,
                                      const void *settings, struct layer_set layers);

static inline bool config_has(const struct model_config *config, int layer, int block)
{
    return layer_set_has(&config->blocks[block].layers, layer);
}

/* Returns how many layers have the block, the output layer included. */
static inline int config_count(const struct model_config *config, int block)
{
    return layer_set_count(&config->blocks[block].layers, config->layers + 1);
}

/* Returns a mask with the bit 1 << block for each of the layer's blocks. */
uint32_t config_blocks_of(const struct model_config *config, int layer);

/* Returns how config.json predicts that a slice of a block's tensor is quantized, given the slice's first input. */
struct quantization config_quantization(const struct model_config *config, int layer, int block, int tensor,
                                        int first_input);

/* Compares all but the vision models. */
bool config_has_same_text_model(const struct model_config *a, const struct model_config *b);
