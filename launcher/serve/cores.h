/* Dealing a host's cores to its workers. It needs only a topology, which may be a made-up one. */
#pragma once

#include <hwloc.h>
#include <stdbool.h>

/* Sets `out` to the processors of worker `index` of `workers`: a run of neighbouring cores among the allowed ones, with
 * their SMT siblings. Returns false if there are more workers than cores, so that they have to share. */
bool cores_deal(hwloc_topology_t topology, hwloc_const_cpuset_t allowed, int index, int workers, hwloc_cpuset_t out);

int cores_count(hwloc_topology_t topology, hwloc_const_cpuset_t set);

/* An OS index for each thread: first one on every core of the set, then their siblings, and then all over again. */
void cores_for_threads(hwloc_topology_t topology, hwloc_const_cpuset_t set, int threads, int *cpus);

/* The level 2 cache that a core of the set has to itself, in bytes, or 0 if unknown. */
size_t cores_cache_size(hwloc_topology_t topology, hwloc_const_cpuset_t set);
