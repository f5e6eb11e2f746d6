/* The plan of a whole job: which rank is what, on which cores and GPUs, with how much memory.
 *
 * MPI has put the ranks on their hosts. The plan decides which of them form each replica. */
#pragma once

#include "base/memory.h"
#include "launcher/options/options.h"
#include "launcher/placement/host.h"

/* Plain data. */
struct seat {
    /* Given. */
    int host, pid;
    uint64_t visible_gpus;

    /* Planned. GPUs are by their place in the host's list. */
    int group, replica, member; /* -1 for a head that does not compute; replicas are counted within the group */
    struct mask cpus;
    uint64_t gpus;
    char gpu_address[16]; /* of the first, on which it computes */
    int turn;             /* among the workers of its host */
    int threads;
    bool shares_cores;
    size_t needed_memory, spare_memory; /* 0 without a model */
};

struct seating {
    /* Given. */
    struct host *hosts;
    struct seat *seats; /* by rank */
    int host_count, rank_count;

    struct seated_group {
        struct layout layout;
        int first_replica, ceiling;
        size_t lora_sizes[3]; /* an adapter's parameters per unit of rank: attention, MLP, unembedding */
        struct bundle offer;  /* the custom resources that each replica has */
    } groups[MAX_GROUPS];
    struct arena arena;
};

/* With room for the hosts and seats, which the caller then fills in. Free it in any case. */
bool seating_init(struct seating *seating, int hosts, int ranks, struct error *err);
void seating_free(struct seating *seating);

/* Adds what the options say of the hosts, and places every replica or says what does not fit. */
bool seating_place(struct seating *seating, const struct options *options, struct error *err);
