/* One rank's part of a loaded model. Functions that compute with it are collective over its replica. */
#pragma once

#include "collectives/tensors.h"
#include "model/files/weights.h"
#include "model/memory/pool.h"

struct model {
    struct model_config config;
    struct shard shard;
    struct weights weights;
    struct device *device;
    struct communicator *replica;
    struct memory_limits limits;
    struct memory_pool pool;
    bool uses_graphs;

    /* The host's memory for a pass. It is kept from one to the next, and replaced when one needs more. */
    void *host_workspace;
    size_t host_workspace_size;
};

struct model_options {
    const char *directory, *cache_directory;
    struct device *device;
    struct communicator *replica;
    struct memory_limits limits;
    bool no_graphs, random_weights;
};

/* Not collective. The device and the communicator must outlive the model. */
struct model *model_load(const struct model_options *options, struct error *err);

/* Collective, once every rank of the replica has loaded its part: opens the pool that all further memory comes from. */
void model_start(struct model *model);

void model_destroy(struct model *model);

/* Returns how many output columns of a projection this rank computes. */
static inline int model_projection_width(const struct model *model, enum projection projection)
{
    return model->shard.projections[projection].outputs.count;
}

/* The outputs of the group of projections that begins with this one, side by side. */
int model_fused_width(const struct model *model, enum projection first);

/* A layer's group of projections as an operation on so many rows, without LoRA. Its tensors have no data. */
struct linear model_linear(const struct model *model, int layer, enum projection first, int rows);
