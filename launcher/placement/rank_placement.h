/* The plan of a whole job: which rank is what, on which cores and GPUs, with how much memory.
 *
 * MPI has put the ranks on their hosts. The plan decides which of them form each replica. */
#pragma once

#include "base/memory.h"
#include "launcher/options/options.h"
#include "launcher/placement/host.h"

/* Plain data. */
struct placed_rank {
    /* Given. */
    int host, pid;
    uint64_t visible_gpus;

    /* Planned. GPUs are by their place in the host's list. */
    int group, replica, replica_rank; /* -1 for a head that does not compute; replicas are counted within the group */
    struct bitmask cpus;
    uint64_t gpus;
    char gpu_address[16]; /* of the first, on which it computes */
    int local_rank;       /* among the workers of its host */
    int threads;
    bool shares_cores;
    size_t needed_memory, spare_memory; /* 0 without a model */
};

struct rank_placement {
    /* Given. */
    struct host *hosts;
    struct placed_rank *ranks; /* by rank */
    int host_count, rank_count;

    struct placed_group {
        struct layout layout;
        int first_replica, ceiling;
        size_t lora_sizes[3]; /* an adapter's parameters per unit of rank: attention, MLP, unembedding */
        struct bundle offer;  /* the custom resources that each replica has */
    } groups[MAX_GROUPS];
    struct arena arena;
};

/* With room for the hosts and seats, which the caller then fills in. Free it in any case. */
bool rank_placement_init(struct rank_placement *placement, int hosts, int ranks, struct error *err);
void rank_placement_free(struct rank_placement *placement);

/* Adds what the options say of the hosts, and places every replica or says what does not fit. */
bool rank_placement_compute(struct rank_placement *placement, const struct options *options, struct error *err);
