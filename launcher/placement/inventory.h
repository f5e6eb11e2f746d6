/* Finds a host's processors, GPUs and memory through hwloc. */
#pragma once

#include "launcher/placement/host.h"

#include <hwloc.h>

/* Loads the topology in the file `xml`, or this machine's if `xml` is NULL. The caller frees the result with
 * hwloc_topology_destroy. */
hwloc_topology_t inventory_load(const char *xml, struct error *err);

/* Fills in the host's memory, its NVIDIA GPUs, and the processors that are in `allowed` (NULL for all). */
void inventory_describe(hwloc_topology_t topology, const struct bitmask *allowed, struct host *host);

/* Gives the name of this process's host: Slurm's name for the node, or else the host name. */
void inventory_own_name(char name[HOST_NAME_SIZE]);

/* Gives the processors that the job may use, as this process sees them. Sets `bound` if the user told mpirun to bind
 * the process to them. */
void inventory_own_processors(hwloc_topology_t topology, struct bitmask *out, bool *bound);

/* Returns this process's cgroup memory limit, as Slurm or a container sets it, or `installed` if that is less. */
int64_t inventory_own_memory(int64_t installed);
