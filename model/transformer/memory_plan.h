/* The memory plan: how much of its device's memory a worker needs, computed from the model's config alone. `tinkerd
 * plan`, the check at start and the worker's own limits all come from here. */
#pragma once

#include "model/config.h"
#include "model/memory/pool.h"

/* The minimum memory with which the largest rank of a replica can train, in bytes. */
struct memory_plan {
    size_t weights;
    size_t libraries;   /* what CUDA, cuBLAS and NCCL allocate while the worker runs; 0 for a CPU */
    size_t adapter;     /* one run of a typical LoRA rank, with its gradient and optimizer state */
    size_t pass_buffer; /* for one micro-batch, with the most recomputation */
};

/* The configuration that a plan is made for. */
struct memory_plan_options {
    const struct model_config *config;
    struct device *device; /* only its constants and its workspace functions are used */
    int ranks_per_replica, group_ranks, token_budget;
    size_t memory; /* on a GPU, the bytes that the worker may use, which decide whether the run is offloaded */
};

struct memory_plan memory_plan_make(const struct memory_plan_options *options);

/* Returns the limits of a worker that has `spare` bytes beside its weights and libraries. A cap that is not 0 in
 * `given` replaces the default. */
struct memory_limits memory_limits_make(size_t spare, bool on_gpu, struct memory_limits given);
