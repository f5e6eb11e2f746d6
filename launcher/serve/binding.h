/* Putting a rank where its seat says. Processors are given by OS index. */
#pragma once

#include "launcher/placement/host.h"

#include <hwloc.h>

/* The whole process, or the calling thread. Fails with errno. */
bool binding_set_affinity(hwloc_topology_t topology, const struct bitmask *cpus, bool whole_process);

/* Has the calling thread, and those that it starts, take memory from the NUMA nodes of these processors while they have
 * any. */
void binding_prefer_memory(hwloc_topology_t topology, const struct bitmask *cpus);

/* A processor for each thread: first one on every core, then their siblings, and then all over again. */
void binding_assign_threads(hwloc_topology_t topology, const struct bitmask *cpus, int threads, int *out);

/* The level 2 cache that the processor's core has to itself, in bytes, or 0 if unknown. */
size_t binding_cache_size(hwloc_topology_t topology, int cpu);
