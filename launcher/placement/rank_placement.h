/* The placement of a whole job: each rank's group and replica, its cores and GPUs, and its memory.
 *
 * MPI has already put the ranks on their hosts. The placement decides which ranks form each replica. */
#pragma once

#include "base/memory.h"
#include "launcher/options/options.h"
#include "launcher/placement/host.h"
#include "model/shard.h"

/* One rank's part of the placement. It holds no pointers, so the head can send it to the rank. */
struct placed_rank {
    /* Inputs, which the caller fills in. */
    int host, pid;
    uint64_t visible_gpus;

    /* Outputs. In a mask of GPUs, bit i stands for the host's gpus[i]. */
    int group, replica, replica_rank; /* -1 for a head that does not compute; replica counts within the group */
    int stage, stages;                /* its pipeline stage, and how many its replica has */
    struct range layers;              /* of its stage; empty without a model */
    struct bitmask cpus;
    uint64_t gpus;
    char gpu_address[16]; /* the PCI address of the rank's first GPU, on which it computes */
    int local_rank;       /* the rank's index among the workers of its host */
    int threads;
    bool shares_cores;               /* the host has too few cores for each worker to have its own */
    size_t needed_memory, pool_size; /* see model/transformer/memory_plan.h; 0 without a model */
    size_t image_cache;              /* beside the pool, if it computes on the CPU */
};

struct rank_placement {
    /* Inputs, which the caller fills in. */
    struct host *hosts;
    struct placed_rank *ranks; /* indexed by MPI rank */
    int host_count, rank_count;

    /* Outputs. */
    struct placed_group {
        struct group_layout layout;
        int first_replica;    /* replicas are numbered through the whole job */
        int ceiling;          /* how many replicas the group may grow to when work queues up */
        size_t lora_sizes[3]; /* an adapter's parameters per unit of LoRA rank: attention, MLP, unembedding */
        struct bundle offer;  /* the custom resources that each replica offers to runs */
    } groups[MAX_GROUPS];
    struct arena arena;
};

/* Allocates `hosts` and `ranks`, which the caller then fills in. Call rank_placement_free even if this call fails. */
bool rank_placement_init(struct rank_placement *placement, int hosts, int ranks, struct error *err);
void rank_placement_free(struct rank_placement *placement);

/* Applies the options' memory and custom resources to the hosts, and places every replica. The groups get the stages
 * that their hosts call for, which pipeline_stages_fit then fits to the models. On failure, `err` says what does not
 * fit. */
bool rank_placement_compute(struct rank_placement *placement, const struct options *options, struct error *err);
