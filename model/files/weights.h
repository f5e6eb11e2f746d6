/* One rank's shard of the frozen weights, on its device.
 *
 * The packed weights have the matrices in the device's layout, and then the vectors as fp32. For a CPU, they are packed
 * once into a file in the cache directory (packed_file.h). Every rank that needs the shard maps that file, so a host
 * holds one copy. For a GPU, they go straight from the model's files into its memory.
 *
 * The matrices of a fused set of projections lie end to end, each projection with all its experts, so that a device can
 * treat them as one matrix. Every fused set and every vector starts at a multiple of 256 bytes.
 *
 * Random weights have the same layout, but are generated in the device's memory, and no file is read or written. */
#pragma once

#include "model/files/packed_file.h"
#include "model/shard.h"

/* One tensor of a block's list: see struct tensor_spec. */
struct weight {
    struct matrix matrix; /* of a projection */
    const float *vector;  /* a projection's bias or NULL, or else the vector itself */
};

struct weights {
    struct matrix embedding;
    struct weight *tensors; /* by slot: see shard_slot */
    struct weight *vision;  /* by vision_slot (model/vision.h); NULL unless shard_has_vision */
    size_t size;            /* of the shard, in bytes */
    struct packed_file packed;
    struct ngram_tables *ngram_tables; /* on the host, and no part of `size`; NULL if the model has none */
    struct device *device;
    void *allocation; /* the device memory that holds the weights, unless `packed` does */
};

struct weights_source {
    const char *directory;
    const char *cache_directory; /* if it cannot be written, the rank packs a copy of its own in memory */
    bool random_weights;         /* generate the weights, and read only the config */
    int threads;                 /* for hashing and packing; 0 means 1 */
    const int *cpus;             /* to pin them to, or NULL */
    const char *vision_refusal;  /* unless it is NULL or empty, the vision model is left out for this reason */
};

/* Returns a new pool of the source's threads, or NULL. */
struct thread_pool *weights_source_threads(const struct weights_source *source, struct error *err);

/* Which model a source holds: see identity.h. */
struct model_identity {
    struct model_config config;
    uint64_t fingerprint; /* never 0 */
    uint64_t format_1_fingerprint;
    uint64_t vision_fingerprint; /* of all that decides an image's encoding and positions; 0 if it takes no images */
    uint64_t settings;           /* the config's part of the fingerprint */
    uint64_t files_version;      /* of the files that have this fingerprint; 0 for random weights */
};

/* Loads a shard. On failure there is nothing to free. */
bool weights_load(struct weights *weights, const struct weights_source *source, const struct model_identity *identity,
                  const struct shard *shard, struct device *device, struct error *err);

/* Returns false if the weights have been damaged since they were loaded. That can happen on a CPU, which computes
 * straight from the packed file. The call is cheap. */
bool weights_are_intact(struct weights *weights);

void weights_free(struct weights *weights);

/* Returns roughly how many bytes a shard's weights take, from the config and the device's type of activations. */
size_t weights_estimate(const struct model_config *config, const struct shard *shard, enum dtype activations);

/* Returns how many bytes the estimate has missed because matrices that the config calls quantized are not. Models that
 * have been converted to bf16 often keep their quantization_config. */
size_t weights_beyond_estimate(const struct weights *weights, const struct model_config *config,
                               const struct shard *shard);
