/* One rank's part of a loaded model. Functions that compute with it are collective over its replica. */
#pragma once

#include "collectives/tensors.h"
#include "model/files/weights.h"

/* Memory that is kept from pass to pass, and replaced when one needs more. */
struct workspace {
    void *memory;
    size_t size;
};

struct model {
    struct model_config config;
    struct slice slice;
    struct weights weights;
    struct device *device;
    struct communicator *replica;
    size_t activation_budget; /* bytes kept for the backward pass; layers that do not fit are recomputed */
    struct workspace on_device, on_host;
};

struct model_options {
    const char *directory, *cache_directory;
    struct device *device;
    struct communicator *replica;
    size_t activation_budget;
};

/* Not collective. The device and the communicator must outlive the model. */
struct model *model_load(const struct model_options *options, struct error *err);
void model_destroy(struct model *model);
