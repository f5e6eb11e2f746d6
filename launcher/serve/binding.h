/* Binds a rank's threads and memory to the processors that it was assigned. Processors are given by OS index. */
#pragma once

#include "launcher/placement/host.h"

#include <hwloc.h>

/* Binds the whole process, or the calling thread, to `cpus`. On failure, returns false and sets errno. */
bool binding_set_affinity(hwloc_topology_t topology, const struct bitmask *cpus, bool whole_process);

/* Makes the calling thread, and the threads that it starts, allocate from the NUMA nodes of `cpus` for as long as
 * those nodes have free memory. */
void binding_prefer_memory(hwloc_topology_t topology, const struct bitmask *cpus);

/* Fills out[threads] with a processor for each thread: one on every core first, then the cores' SMT siblings, and
 * then the same processors again. Gives -1 if `cpus` has no processor of the topology. */
void binding_assign_threads(hwloc_topology_t topology, const struct bitmask *cpus, int threads, int *out);

/* Returns one core's share of the processor's L2 cache, in bytes, or 0 if that is unknown. */
size_t binding_cache_size(hwloc_topology_t topology, int cpu);
