/* What a worker needs of its device's memory, from the model's shape alone. `tinkerd plan`, the check at start and the
 * worker's own limits all come from here. */
#pragma once

#include "model/config.h"
#include "model/memory/pool.h"

/* The least with which the largest rank of a replica can train, in bytes. */
struct memory_plan {
    size_t weights;
    size_t libraries; /* what CUDA, cuBLAS and NCCL take as the job goes on; 0 for a CPU */
    size_t adapter;   /* one run of a typical LoRA rank, with its gradient and optimizer state */
    size_t workspace; /* one micro-batch, with as much recomputed as can be */
};

struct memory_job {
    const struct model_config *config;
    struct device *device; /* only its numbers and its workspace functions are used */
    int ranks_per_replica, group_ranks, token_budget;
};

struct memory_plan memory_plan_make(const struct memory_job *job);

/* For a worker that has `spare` bytes beside its weights and libraries. What is 0 in `given` gets its default. */
struct memory_limits memory_limits_make(size_t spare, bool on_gpu, struct memory_limits given);
