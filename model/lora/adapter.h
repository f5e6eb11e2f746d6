/* A LoRA adapter: each trained projection W acts as W + (LORA_ALPHA / rank) B A.
 *
 * Its parameters are one flat array, the same on every rank and in every file: for each layer, each trained projection
 * in order, and last the unembedding; for each of those A as [rank][inputs], then B transposed, as [rank][outputs].
 * A layer's experts share the factor on the side of the residual stream, and the other is there for each in turn.
 * A rank of a replica uses the columns of its slice, and its gradient is a term of the whole. */
#pragma once

#include "model/config.h"

struct model;

#define LORA_ALPHA 32
#define LORA_MAX_RANK 1024

struct lora_config {
    int rank;
    bool train_attention, train_mlp, train_unembed;
};

/* A factor is [copies][rank][width]. */
struct factor_shape {
    size_t copies, width;
};

/* The arrays of `count` floats that an adapter has, in the order in which they follow each other. */
enum adapter_array { ADAPTER_WEIGHTS, ADAPTER_FIRST_MOMENT, ADAPTER_SECOND_MOMENT, ADAPTER_GRADIENT, ADAPTER_ARRAYS };

struct adapter {
    struct lora_config config;
    struct model *model;
    struct device *device;
    bool trainable; /* if not, it has only its weights */
    size_t count;

    /* One allocation of `size` bytes on the device. */
    float *arrays;
    void *operands;     /* the weights as operations read them: a rounded copy, or on a CPU the weights themselves */
    struct lora *loras; /* where the factors of this rank's slice lie in those, by adapter_lora_index */
    size_t size;

    struct factor_shape shapes[PROJECTION_COUNT][2]; /* of A and B */
    size_t starts[][PROJECTION_COUNT];               /* of each layer's As */
};

bool lora_check(const struct lora_config *config, struct error *err);
bool lora_trains(const struct lora_config *config, enum projection projection);

/* Whether the layer has the projection, and LoRA trains it. */
bool lora_covers(const struct model_config *model, const struct lora_config *config, int layer,
                 enum projection projection);

/* `unsharded` is the model's one slice. */
struct factor_shape lora_shape(const struct shard *unsharded, enum projection projection, bool is_b);
size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config);

/* The bytes that an adapter takes on a device with that type of activations. */
size_t adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                      enum dtype activations);

/* All zeros. Collective over the model's replica, and all its ranks fail if one does. */
struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable,
                               struct error *err);
void adapter_destroy(struct adapter *adapter);

/* Makes each A uniform within 1 / sqrt(inputs) of zero, as a function of the seed alone. */
void adapter_randomize(struct adapter *adapter, uint64_t seed);

/* Call after changing the weights, so that operations see them. */
void adapter_refresh(struct adapter *adapter);

static inline float *adapter_array(const struct adapter *adapter, enum adapter_array array)
{
    return adapter->arrays + array * adapter->count;
}

static inline int adapter_lora_index(int layer, enum projection projection)
{
    return layer * PROJECTION_COUNT + (int)projection;
}

static inline struct lora_span adapter_span(const struct adapter *adapter, int first_row, int rows)
{
    return (struct lora_span){first_row, rows, adapter->config.rank, (float)LORA_ALPHA / (float)adapter->config.rank,
                              adapter->loras};
}
