/* One rank's slice of the frozen weights, on its device.
 *
 * The slice is packed once into a file of the cache directory, which every rank that needs it then maps, so a host
 * holds one copy. The file has the matrices in the device's packing, and then the vectors as fp32. The matrices of a
 * group of projections lie end to end, each projection with all its experts, so that a device can take them for one.
 * Every group and every vector starts on a multiple of 256 bytes. The file's name is a hash of all that decides its
 * content, so it is either right or absent.
 *
 * Random weights have the same layout, but are made in the device's memory, and no file is read or written. */
#pragma once

#include "base/file.h"
#include "model/config.h"

/* What a layer lacks is NULL. */
struct layer_weights {
    const float *norms[2]; /* before each of its halves */
    struct matrix matrices[PROJECTION_COUNT];
    const float *biases[PROJECTION_COUNT];
    const float *query_norm, *key_norm;
    const float *convolutions[3]; /* of a delta block's q, k and v */
    const float *delta_rates, *delta_biases, *delta_norm;
};

struct weights {
    struct matrix embedding;
    struct layer_weights *layers; /* and after them the output block's */

    /* Tells models apart, whatever their name, sharding or slice. It covers the start, middle and end of every matrix
     * (of experts, the first's): enough to tell two trainings apart without reading them whole. */
    uint64_t fingerprint;
    size_t size; /* in bytes, of the whole slice */
    struct mapping packed;
    struct device *device;
    const void *view; /* the device's, of the packed file */
    void *random;     /* or the device memory that holds random weights */
};

struct weights_source {
    const char *directory;
    const char *cache_directory; /* if it cannot be written, the rank packs a copy of its own in memory */
    const struct model_config *config;
    const struct shard *shard;
    bool random_weights; /* neither directory is used */
};

bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err);
void weights_free(struct weights *weights);

/* Roughly what a slice takes, from the config alone. */
size_t weights_estimate(const struct model_config *config, const struct shard *shard);
