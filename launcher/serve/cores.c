#include "launcher/serve/cores.h"

#include "base/memory.h"

/* The next core that has a processor in the set. Where the topology shows no cores, each processor counts as one. */
static hwloc_obj_t next_core(hwloc_topology_t topology, hwloc_const_cpuset_t set, hwloc_obj_t previous)
{
    return hwloc_get_next_obj_covering_cpuset_by_depth(
        topology, set, hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE), previous);
}

int cores_count(hwloc_topology_t topology, hwloc_const_cpuset_t set)
{
    int count = 0;
    for (hwloc_obj_t core = NULL; (core = next_core(topology, set, core));)
        count++;
    return count;
}

bool cores_deal(hwloc_topology_t topology, hwloc_const_cpuset_t allowed, int index, int workers, hwloc_cpuset_t out)
{
    int count = MAX(cores_count(topology, allowed), 1), place = 0;
    int first = count >= workers ? (int)((int64_t)count * index / workers) : index % count;
    int end = count >= workers ? (int)((int64_t)count * (index + 1) / workers) : first + 1;
    hwloc_bitmap_zero(out);
    for (hwloc_obj_t core = NULL; (core = next_core(topology, allowed, core)); place++)
        if (place >= first && place < end)
            hwloc_bitmap_or(out, out, core->cpuset);
    hwloc_bitmap_and(out, out, allowed);
    return count >= workers;
}

/* The OS index of the core's nth processor within the set, or -1. */
static int sibling(hwloc_obj_t core, hwloc_const_cpuset_t set, int nth)
{
    int cpu = -1;
    while ((cpu = hwloc_bitmap_next(core->cpuset, cpu)) >= 0 && (!hwloc_bitmap_isset(set, (unsigned)cpu) || nth-- > 0))
        continue;
    return cpu;
}

void cores_for_threads(hwloc_topology_t topology, hwloc_const_cpuset_t set, int threads, int *cpus)
{
    int placed = 0, distinct = MIN(threads, hwloc_bitmap_weight(set));
    for (int nth = 0; nth < distinct; nth++)
        for (hwloc_obj_t core = NULL; placed < distinct && (core = next_core(topology, set, core));)
            if (sibling(core, set, nth) >= 0)
                cpus[placed++] = sibling(core, set, nth);
    for (int i = placed; i < threads; i++)
        cpus[i] = placed > 0 ? cpus[i % placed] : -1;
}

size_t cores_cache_size(hwloc_topology_t topology, hwloc_const_cpuset_t set)
{
    hwloc_obj_t cache = hwloc_get_next_obj_covering_cpuset_by_type(topology, set, HWLOC_OBJ_L2CACHE, NULL);
    return cache ? cache->attr->cache.size / (size_t)MAX(cores_count(topology, cache->cpuset), 1) : 0;
}
