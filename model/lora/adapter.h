/* A LoRA adapter: each trained projection W acts as W + (LORA_ALPHA / rank) B A.
 *
 * Its parameters are one flat array, the same on every rank and in every file: for each layer, each trained projection
 * in order, and last the unembedding; for each of those A as [rank][inputs], then B transposed, as [rank][outputs].
 * A layer's experts share the factor on the side of the residual stream, and the other is there for each in turn.
 * A rank of a replica uses the columns of its slice, and its gradient is a term of the whole. */
#pragma once

#include "model/config.h"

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
    struct device *device;
    bool trainable; /* if not, it has only its weights */
    float *arrays;
    size_t count;
    struct factor_shape shapes[PROJECTION_COUNT][2]; /* of A and B */
    size_t starts[][PROJECTION_COUNT];               /* of each layer's As */
};

bool lora_check(const struct lora_config *config, struct error *err);
bool lora_trains(const struct lora_config *config, enum projection projection);

/* Whether the layer has the projection, and LoRA trains it. */
bool lora_covers(const struct model_config *model, const struct lora_config *config, int layer,
                 enum projection projection);

/* `whole` is the model's one slice. */
struct factor_shape lora_shape(const struct slice *whole, enum projection projection, bool is_b);
size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config);

/* All zeros. */
struct adapter *adapter_create(struct device *device, const struct model_config *model,
                               const struct lora_config *config, bool trainable, struct error *err);
void adapter_destroy(struct adapter *adapter);

/* Makes each A uniform within 1 / sqrt(inputs) of zero, as a function of the seed alone. */
void adapter_randomize(struct adapter *adapter, const struct model_config *model, uint64_t seed);

static inline float *adapter_array(const struct adapter *adapter, enum adapter_array array)
{
    return adapter->arrays + array * adapter->count;
}

/* The factors of a trained projection, cut to a slice. The caller fills in the rows. */
struct lora_span adapter_span(const struct adapter *adapter, const struct slice *slice, int layer,
                              enum projection projection);
