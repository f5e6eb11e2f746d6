/* One rank's shard of a loaded model, with the device and the memory that it computes with. Functions that compute with
 * a model are collective over its replica: every rank makes the same calls in the same order.
 *
 * Within model/, a folder includes only itself and what is listed above it:
 *
 *     the other *.h      a model's list of blocks, each rank's tensors, and the interfaces of blocks/ and families/
 *     memory/, files/    the device's memory pool; reading configs, weights and tokenizers
 *     model.h            this file
 *     lora/              adapters and their optimizer
 *     pass/              a batch, and the state of one pass over it
 *     vision/            encoding the images of a batch
 *     blocks/            attention, MLPs, experts and the other kinds of blocks
 *     families/          which blocks the config.json of each family stands for
 *     transformer/       laying out a pass in memory, and running it through the layers and the unembedding
 *     train/             losses, micro-batches, and training on them
 *     sample/            the KV cache and decoding */
#pragma once

#include "collectives/tensors.h"
#include "model/files/weights.h"
#include "model/memory/image_cache.h"
#include "model/memory/pool.h"

struct model {
    struct model_config config;
    struct shard shard;
    float rope_frequencies[MAX_BLOCKS][MAX_HEAD_SIZE / 2]; /* of each block that has RoPE */
    struct weights weights;
    struct device *device;
    struct communicator *replica;  /* all its ranks, stage after stage; it carries no tensors */
    struct communicator *stage;    /* the ranks that split this stage's tensors */
    struct communicator *pipeline; /* the ranks that have this one's place in each stage */
    struct memory_limits limits;
    struct memory_pool pool;
    struct image_cache image_cache;
    bool uses_graphs; /* decode steps may run as CUDA graphs */

    /* Holds what a pass needs in host memory. It is reused by later passes, and replaced when one needs more. */
    void *host_pass_buffer;
    size_t host_pass_buffer_size;
};

struct model_options {
    struct weights_source source;
    struct device *device;
    struct communicator *replica, *stage, *pipeline; /* see struct model */
    struct memory_limits limits;
    bool no_graphs;
};

/* Fails, naming the setting, if the device cannot compute the model. It needs only the device's constants. */
bool model_check_device(const struct model_config *config, const struct device *device, struct error *err);

/* Loads this rank's shard of the model that identity_find has found in the source. It is not collective. Returns NULL
 * on failure. The device and the communicators must outlive the model. */
struct model *model_load(const struct model_options *options, const struct model_identity *identity, struct error *err);

/* Creates the memory pool, from which all further device memory comes. It is collective, and is called once every rank
 * of the replica has loaded its shard. */
void model_start(struct model *model);

void model_destroy(struct model *model);

/* Returns the tensors of a layer's block, in the order of its list. They have no data if the model is not loaded. */
const struct weight *model_weights(const struct model *model, int layer, int block);

/* Returns a block's fused set of projections as a linear operation on `rows` rows, without LoRA. Its x and y have their
 * types and shapes but no data, and so do its weights if the model has none loaded. */
struct linear model_linear(const struct model *model, int layer, int block, int first, int rows);
