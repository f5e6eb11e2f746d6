/* One rank's shard of the frozen weights, on its device.
 *
 * The shard is packed once into a file in the cache directory. Every rank that needs the shard maps that file, so a
 * host holds one copy. The file has the matrices in the device's layout, and then the vectors as fp32. The matrices of
 * a fused set of projections lie end to end, each projection with all its experts, so that a device can treat them as
 * one matrix. Every fused set and every vector starts at a multiple of 256 bytes. The file's name is a hash of all that
 * decides its content, so the file is either right or absent.
 *
 * Random weights have the same layout, but are generated in the device's memory, and no file is read or written. */
#pragma once

#include "base/file.h"
#include "model/config.h"

/* One layer's weights. Those that the layer does not have are NULL. */
struct layer_weights {
    const float *norms[2]; /* of the RMSNorm before each sublayer */
    struct matrix matrices[PROJECTION_COUNT];
    const float *biases[PROJECTION_COUNT];
    const float *query_norm, *key_norm;
    const float *convolutions[3]; /* of a delta block's q, k and v */
    const float *delta_rates, *delta_biases, *delta_norm;
};

struct weights {
    struct matrix embedding;
    struct layer_weights *layers; /* [layers + 1]; the last has the final norm and the unembedding */

    /* A hash that identifies the model, whatever its name, its division into files or this rank's shard. It covers the
     * start, middle and end of every matrix (for experts, of the first expert's), which is enough to tell two
     * fine-tunes apart without reading them whole. */
    uint64_t fingerprint;
    size_t size; /* of the shard, in bytes */
    struct mapping packed;
    struct device *device;
    const void *view; /* the device's view of the packed file; NULL for random weights */
    void *random;     /* the device memory that holds random weights; otherwise NULL */
};

struct weights_source {
    const char *directory;
    const char *cache_directory; /* if it cannot be written, the rank packs a copy of its own in memory */
    const struct model_config *config;
    const struct shard *shard;
    bool random_weights; /* generate the weights, and use neither directory */
};

/* Loads a shard, after packing it into the cache directory if no rank has yet. On failure there is nothing to free. */
bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err);
void weights_free(struct weights *weights);

/* Returns roughly how many bytes a shard's weights take, from the config alone. */
size_t weights_estimate(const struct model_config *config, const struct shard *shard);
