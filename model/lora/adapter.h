/* A LoRA adapter: each trained projection W acts as W + (LORA_ALPHA / rank) B A, where rank is the LoRA rank.
 *
 * An adapter is a list of named matrices, of which a rank holds only its slices (layout.h). The weights, the gradient
 * and each array of the optimizer's state are one array of those slices.
 *
 * A pass uses only the gradient and the compute weights. If a run is too large for its GPU, it is "offloaded": its fp32
 * weights and its optimizer's state, with AdamW two thirds of its size, lie in mapped host memory (kernels/device.h),
 * and cross the bus at each step. The same kernels compute on them, so no result changes. A sampler is offloaded if a
 * run with its config would be, and all ranks of a replica go by the one that holds the most. */
#pragma once

#include "model/lora/layout.h"

struct communicator;
struct model;

#define LORA_ALPHA 32

/* Upper bounds on the magnitudes in a rank's arrays, or INFINITY where none is known: see adamw_overflow.h. Only an
 * optimizer that uses them keeps them true. */
struct adapter_bounds {
    double weights, first_moment, second_moment;
};

struct adapter {
    struct lora_config config;
    struct model *model;
    struct device *device;
    bool trainable; /* false for a sampler's adapter, which has only its weights */
    bool offloaded;
    struct lora_layout layout;
    struct arena arena; /* holds the layout's list */

    /* The pointers below lie in one allocation from the memory pool, except for `arrays` if the adapter is offloaded.
     */
    void *memory;
    size_t size;
    float *arrays;   /* the weights and then the optimizer's state, end to end */
    float *gradient; /* NULL unless the adapter is trainable */
    void *workspace; /* scratch for the optimizer's step, if the adapter is trainable */
    size_t workspace_size;
    void *compute_weights; /* what kernels read: a bf16 copy of the weights on a GPU, and `arrays` on a CPU */
    struct lora *loras;    /* where this rank's shard of each factor lies, by slot: see shard_slot */

    struct adapter_bounds bounds;
};

/* The replica that an adapter is sized for. */
struct adapter_target {
    int ranks, stages; /* as for config_shard */
    enum dtype activations;
    size_t offload_above; /* that of its struct memory_limits */
};

/* The bytes that an adapter takes on the rank that holds the most of it. Every rank accounts for it at this size. */
struct adapter_memory {
    size_t pool;      /* on the device */
    size_t offloaded; /* in pinned host memory, or 0 if it is not offloaded */
    size_t workspace; /* the part of `pool` that is scratch for the optimizer's step */
    size_t copy;      /* in host memory, for as long as an export or an import of it is under way */
};

struct adapter_memory adapter_memory(const struct model_config *model, const struct lora_config *config, bool trainable,
                                     const struct adapter_target *target);

/* Returns an adapter of all zeros from the model's memory pool. It is collective over the replica, and returns NULL on
 * all ranks if it fails on one. */
struct adapter *adapter_create(struct model *model, const struct lora_config *config, bool trainable,
                               struct error *err);
void adapter_destroy(struct adapter *adapter);

/* Initializes each A uniformly within 1 / sqrt(inputs) of zero, as a function of the seed alone, whatever the ranks. B
 * is not changed. */
void adapter_randomize(struct adapter *adapter, uint64_t seed);

/* Rounds the weights into `compute_weights`. It must be called after every change to the weights. */
void adapter_update_compute_weights(struct adapter *adapter);

/* Does the same after the arrays have been overwritten with any values, and forgets their bounds. */
void adapter_note_overwritten(struct adapter *adapter);

/* Copies the parameters that this rank owns of each of the first `arrays` to the host, end to end. */
void adapter_download(const struct adapter *adapter, int arrays, float *host);

/* Sets the first `arrays` from such a copy, and clears the optimizer's state if it is not among them. It is collective
 * over the stage. */
void adapter_upload(struct adapter *adapter, int arrays, const float *host);

/* These copy `arrays` from one rank to another that holds the same slices. */
void adapter_send(const struct adapter *adapter, struct communicator *peers, int receiver);
void adapter_receive(struct adapter *adapter, struct communicator *peers, int sender);

static inline float *adapter_weights(const struct adapter *adapter)
{
    return adapter->arrays;
}

/* Returns one of the optimizer's `state_arrays`. */
static inline float *adapter_state(const struct adapter *adapter, int index)
{
    return adapter->arrays + (size_t)(1 + index) * adapter->layout.count;
}

/* Returns how many arrays an adapter has that holds its optimizer's state besides the weights. */
static inline int adapter_arrays_with_state(const struct lora_config *config)
{
    return 1 + optimizer_kind_of(config->optimizer)->state_arrays;
}

static inline int adapter_array_count(const struct adapter *adapter)
{
    return adapter->trainable ? adapter_arrays_with_state(&adapter->config) : 1;
}

/* Returns the bytes of `arrays`. */
static inline size_t adapter_arrays_size(const struct adapter *adapter)
{
    return (size_t)adapter_array_count(adapter) * adapter->layout.count * sizeof(float);
}

/* Returns the span that applies the adapter to a range of a batch's rows. */
static inline struct lora_span adapter_span(const struct adapter *adapter, int first_row, int rows)
{
    return (struct lora_span){first_row, rows, adapter->config.rank, (float)LORA_ALPHA / (float)adapter->config.rank,
                              adapter->loras};
}
