/* One rank's slice of the frozen weights, on its device.
 *
 * The slice is packed once into a file of the cache directory, which every rank that needs it then maps, so a host
 * holds one copy. The file is its tensors in order, each on a multiple of 64 bytes: matrices in the device's packing,
 * vectors as fp32. Its name is a hash of all that decides its content, so it is either right or absent. */
#pragma once

#include "base/file.h"
#include "model/config.h"

struct layer_weights {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; /* NULL without head norms */
    struct matrix matrices[LAYER_PROJECTIONS];
    const float *biases[LAYER_PROJECTIONS]; /* NULL for none */
};

struct weights {
    struct matrix embedding, unembedding;
    const float *final_norm;
    struct layer_weights *layers;

    /* Tells models apart, whatever their name, sharding or slice. It covers the start, middle and end of every tensor:
     * enough to tell two trainings apart without reading them whole. */
    uint64_t fingerprint;
    struct mapping packed;
};

struct weights_source {
    const char *directory;
    const char *cache_directory; /* if it cannot be written, the rank packs a copy of its own in memory */
    const struct model_config *config;
    const struct slice *slice;
};

bool weights_load(struct weights *weights, const struct weights_source *source, struct device *device,
                  struct error *err);
void weights_free(struct weights *weights);

/* Roughly what a slice takes, from the config alone. */
size_t weights_estimate(const struct model_config *config, const struct slice *slice);
