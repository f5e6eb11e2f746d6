/* A LoRA adapter: each trained projection W acts as W + (LORA_ALPHA / rank) B A, where rank is the LoRA rank.
 *
 * The parameters are one flat array, which is the same on every rank of a replica and in every file. It goes layer by
 * layer, with the unembedding last, and within a layer in the order of the blocks and their tensor lists. Each trained
 * projection has its factor A as [rank][inputs], and then B transposed, as [rank][outputs]. A layer's experts share the
 * factor on the side of the residual stream, and each expert has its own copy of the other factor.
 *
 * A rank of a replica computes with the columns that belong to its shard, so the true gradient is the sum of all
 * ranks'.
 *
 * A pass uses only the gradient and the compute weights. If a run is too large for its GPU, it is "offloaded": its fp32
 * weights and Adam's moments, two thirds of its size, lie in mapped host memory (kernels/device.h), and cross the bus
 * at each step of the optimizer. The same kernels compute on them, so no result changes. A sampler is offloaded if a
 * run with its config would be. */
#pragma once

#include "model/shard.h"

struct model;

#define LORA_ALPHA 32
#define LORA_MAX_RANK 1024

struct lora_config {
    int rank; /* the LoRA rank */
    bool train_attention, train_mlp, train_unembed;
};

/* A factor is [copies][LoRA rank][width]. It has a copy for each expert, or else one. */
struct factor_shape {
    size_t copies, width;
};

/* An adapter's arrays of `parameter_count` floats each. The moments are Adam's. */
enum adapter_array { ADAPTER_WEIGHTS, ADAPTER_FIRST_MOMENT, ADAPTER_SECOND_MOMENT, ADAPTER_GRADIENT, ADAPTER_ARRAYS };

/* Upper bounds on the magnitudes in an adapter's arrays, or INFINITY where none is known: see overflow.h. */
struct adapter_bounds {
    double weights, first_moment, second_moment;
};

struct adapter {
    struct lora_config config;
    struct model *model;
    struct device *device;
    bool trainable; /* false for a sampler's adapter, which has only ADAPTER_WEIGHTS */
    bool offloaded;
    size_t parameter_count;

    /* The pointers below lie in one allocation from the memory pool, except for `arrays` if the adapter is offloaded.
     */
    void *memory;
    size_t size;
    float *arrays;         /* those before ADAPTER_GRADIENT, end to end */
    float *gradient;       /* NULL unless the adapter is trainable */
    void *compute_weights; /* what kernels read: a bf16 copy of the weights on a GPU, and `arrays` on a CPU */
    struct lora *loras;    /* where this rank's shard of each factor lies, by slot: see shard_slot */

    struct adapter_bounds bounds;
    size_t starts[]; /* by slot: the index of A's first parameter */
};

/* Checks that the LoRA rank is in range, and that something is trained. */
bool lora_check(const struct lora_config *config, struct error *err);

/* Returns whether an adapter with this config has factors for the tensor. */
bool lora_trains(const struct lora_config *config, const struct tensor_spec *tensor);

/* Like shard_next_tensor, for the projections that the adapter trains. They come in the order of its parameters. */
bool lora_next_projection(const struct model_config *model, const struct shard *shard, const struct lora_config *config,
                          struct tensor_cursor *cursor);

/* Returns the shape of a projection's whole factor A or B. */
struct factor_shape lora_shape(const struct tensor_spec *projection, bool is_b);
size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config);

/* Returns the bytes that an adapter takes on a device with that type of activations. `offload_above` is that of
 * the device's struct memory_limits. */
size_t adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                      enum dtype activations, size_t offload_above);

/* Returns an adapter of all zeros from the model's memory pool. It is collective over the replica, and returns NULL on
 * all ranks if it fails on one. */
struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable,
                               struct error *err);
void adapter_destroy(struct adapter *adapter);

/* Initializes each A uniformly within 1 / sqrt(inputs) of zero, as a function of the seed alone. B is not changed. */
void adapter_randomize(struct adapter *adapter, uint64_t seed);

/* Rounds ADAPTER_WEIGHTS into `compute_weights`. It must be called after every change to the weights. */
void adapter_update_compute_weights(struct adapter *adapter);

/* Does the same after the arrays have been overwritten with any values, and forgets their bounds. */
void adapter_note_overwritten(struct adapter *adapter);

static inline float *adapter_array(const struct adapter *adapter, enum adapter_array array)
{
    return array == ADAPTER_GRADIENT ? adapter->gradient : adapter->arrays + array * adapter->parameter_count;
}

/* Returns the span that applies the adapter to a range of a batch's rows. */
static inline struct lora_span adapter_span(const struct adapter *adapter, int first_row, int rows)
{
    return (struct lora_span){first_row, rows, adapter->config.rank, (float)LORA_ALPHA / (float)adapter->config.rank,
                              adapter->loras};
}
