/* Finding out, through hwloc, what a host has. */
#pragma once

#include "launcher/placement/host.h"

#include <hwloc.h>

/* Of this machine, or with `xml` of the one that the file describes. For hwloc_topology_destroy. */
hwloc_topology_t inventory_load(const char *xml, struct error *err);

/* Fills in the processors that are `allowed` (NULL for all), the GPUs and the memory. */
void inventory_describe(hwloc_topology_t topology, const struct bitmask *allowed, struct host *host);

/* The rest are about this process. */

void inventory_own_name(char name[HOST_NAME_SIZE]);

/* The processors that its job was given. `bound` tells whether mpirun was told to keep it to these. */
void inventory_own_processors(hwloc_topology_t topology, struct bitmask *out, bool *bound);

/* What Slurm or a container lets it have, if that is less than `installed`. */
int64_t inventory_own_memory(int64_t installed);
