/* The memory plan: how much of its device's memory a worker needs, computed from the model's config alone. `tinkerd
 * plan`, the check at start and the worker's own limits all come from here.
 *
 * A replica's ranks differ. The first stage has the embedding and the most passes in flight, the last has the logits,
 * and heads and experts need not divide evenly. But the memory pool (model/memory/pool.h) has the smallest of the
 * ranks' capacities, and counts each allocation at its largest size on any rank. So each part of a plan is that of the
 * rank on which it is largest. */
#pragma once

#include "model/transformer/pass_buffer.h"

/* What a plan is made for. The stages must divide the ranks, and be within stages_max and config_max_ranks. */
struct memory_plan_options {
    const struct model_config *config;
    struct device *device; /* only its constants and its workspace functions are used */
    int ranks_per_replica, stages, group_ranks;
    int token_budget, lora_rank;
    int sequence_length; /* of the longest datum; 0 if none is longer than the token budget */
    size_t memory;       /* the bytes that may be used; on a GPU they decide whether the run is offloaded */
    enum optimizer_id optimizer;
};

/* Returns the tokens in the largest micro-batch. Short datums are packed up to the token budget. */
static inline int memory_plan_sequence_length(const struct memory_plan_options *options)
{
    return MAX(options->sequence_length, options->token_budget);
}

/* Returns the tokens of the largest image that the image processor and the sequence length allow. */
int memory_plan_image_tokens(const struct memory_plan_options *options);

/* The minimum memory with which a rank can train, in bytes. */
struct memory_plan {
    size_t weights;
    size_t libraries;              /* what CUDA, cuBLAS and NCCL allocate while the worker runs; 0 for a CPU */
    struct adapter_memory run;     /* one adapter, with its gradient and optimizer state */
    struct pass_buffer_parts pass; /* with the most recomputation and a full pipeline, or for the largest image */

    /* These add nothing to the minimum. */
    struct adapter_memory sampler;
    size_t sequence_cache;  /* what a sequence of memory_plan_sequence_length tokens takes of the KV cache */
    size_t replica_weights; /* of all ranks together */
    size_t vision_weights;  /* which each rank of the first stage has among its weights */
    size_t encoder;         /* the workspace for the largest image, which `pass` is at least */
};

struct memory_plan memory_plan_make(const struct memory_plan_options *options);

/* Returns a lower bound on memory_plan_needed that is much quicker to compute. */
size_t memory_plan_lower_bound(const struct memory_plan_options *options, int workers);

/* These two functions are for the workers of a group that share a host's memory, or for one worker on its GPU. They
 * return the bytes that those need together, and the size of each one's pool if they have `memory` bytes. */
size_t memory_plan_needed(const struct memory_plan *plan, int workers);
size_t memory_plan_pool_size(const struct memory_plan *plan, int workers, size_t memory);

/* Returns the limits of a worker that has `spare` bytes beside its weights and libraries. A cap that is not 0 in
 * `given` replaces the default. */
struct memory_limits memory_limits_make(size_t spare, bool on_gpu, struct memory_limits given);
