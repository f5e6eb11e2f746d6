/* What a host has to offer, as plain data: it may be sent between ranks, or made up by a test. */
#pragma once

#include "engine/resources/bundle.h"
#include "launcher/placement/hostlist.h"

#define MAX_PROCESSORS 2048
#define MAX_GPUS 64

/* Zeroed is empty. It holds OS indexes, which may have gaps, or places in a list. */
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

/* Where something is, from the widest level inward. Two things are as close as their paths agree. */
enum topology_level {
    LEVEL_SOCKET,
    LEVEL_NUMA,
    LEVEL_OUTER, /* a processor's last cache, or the port of the root complex that a GPU is behind */
    LEVEL_INNER, /* its core, or the nearest PCI switch */
    LEVEL_COUNT,
};
struct locality {
    int16_t path[LEVEL_COUNT];
};

/* Both lists are in the order of the topology, so that neighbours are next to each other. */
struct host {
    char name[HOST_NAME_SIZE];
    int ranks; /* that can be workers */
    int64_t memory;
    struct bundle custom;

    int processor_count;
    bool bound_by_mpirun;
    int installed_processors; /* those that the job may not use included */
    struct processor {
        struct locality locality;
        int16_t os_index, logical_index;
    } processors[MAX_PROCESSORS];

    int gpu_count;
    uint64_t hidden_gpus; /* by their place in the list */
    struct gpu {
        struct locality locality;
        char address[16]; /* on the PCI bus */
    } gpus[MAX_GPUS];
};
