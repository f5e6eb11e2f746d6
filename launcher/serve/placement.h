/* Where this rank runs: its share of the cores and the memory that the job has on its host. */
#pragma once

#include <hwloc.h>

#include "collectives/world.h"

/* Plain data, for the head to gather. */
struct placement_summary {
    char host[256];
    size_t host_memory;
    int host_workers;
    char cpus[128]; /* as a list of ranges */
    int threads;
    bool shares_cores;
};

struct placement {
    struct placement_summary summary;
    hwloc_topology_t topology;
    hwloc_cpuset_t cpuset;
    int *thread_cpus; /* [threads] */
    size_t cache_size;
};

/* Collective over the world, and every rank fails if one does. `threads` and `host_memory` may be 0. Free the placement
 * in any case. The process is left free to run on all of the job's cores on its host. */
bool placement_make(struct placement *placement, struct communicator *world, bool is_worker, int threads,
                    size_t host_memory, struct error *err);
void placement_free(struct placement *placement);

/* Confines a worker to its cores: the whole process, or the calling thread if the process is the head's too. */
void placement_bind(const struct placement *placement, bool whole_process);
