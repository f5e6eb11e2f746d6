/* The hardware of a host. The description holds no pointers, so it can be sent between ranks or made up by a test. */
#pragma once

#include "engine/resources/bundle.h"
#include "launcher/placement/hostlist.h"

#define MAX_PROCESSORS 2048
#define MAX_GPUS 64

/* A set of OS indexes, which may have gaps, or of indexes into an array. A zeroed bitmask is empty. */
struct bitmask {
    unsigned long words[2 * MAX_PROCESSORS / 64];
};
#define BITMASK_BITS (2 * MAX_PROCESSORS)

static inline bool bitmask_has(const struct bitmask *mask, int bit)
{
    return mask->words[bit / 64] >> bit % 64 & 1;
}

static inline void bitmask_add(struct bitmask *mask, int bit)
{
    mask->words[bit / 64] |= 1UL << bit % 64;
}

/* The levels of the hardware topology, from the outermost inward. */
enum topology_level {
    LEVEL_SOCKET,
    LEVEL_NUMA,
    LEVEL_OUTER, /* a processor's L3 cache, or the PCI root port above a GPU */
    LEVEL_INNER, /* a processor's core, or the PCI switch nearest to a GPU */
    LEVEL_COUNT,
};

/* The position of a processor or GPU, as an id at each level. The longer two paths agree, the closer they are. */
struct locality {
    int16_t path[LEVEL_COUNT];
};

/* The processors and the GPUs are listed in topology order, so that neighbours in the hardware are adjacent. */
struct host {
    char name[HOST_NAME_SIZE];
    int ranks;      /* how many of the host's ranks can be workers */
    int64_t memory; /* bytes that the job may use */
    struct bundle custom;

    int processor_count;      /* hardware threads that the job may use */
    bool bound_by_mpirun;     /* the user told mpirun to bind the ranks */
    int installed_processors; /* all hardware threads, including those that the job may not use */
    struct processor {
        struct locality locality;
        int16_t os_index, logical_index;
    } processors[MAX_PROCESSORS];

    int gpu_count;
    uint64_t hidden_gpus; /* bit i is set if no worker can see gpus[i] */
    struct gpu {
        struct locality locality;
        char address[16]; /* on the PCI bus */
    } gpus[MAX_GPUS];
};
