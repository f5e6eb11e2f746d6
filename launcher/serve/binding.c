#include "launcher/serve/binding.h"

#include "base/memory.h"

static hwloc_cpuset_t to_cpuset(const struct bitmask *cpus)
{
    hwloc_cpuset_t set = hwloc_bitmap_alloc();
    if (set)
        hwloc_bitmap_from_ulongs(set, COUNT_OF(cpus->words), cpus->words);
    return set;
}

bool binding_set_affinity(hwloc_topology_t topology, const struct bitmask *cpus, bool whole_process)
{
    hwloc_cpuset_t set = to_cpuset(cpus);
    bool ok =
        set && hwloc_set_cpubind(topology, set, whole_process ? HWLOC_CPUBIND_PROCESS : HWLOC_CPUBIND_THREAD) == 0;
    hwloc_bitmap_free(set);
    return ok;
}

void binding_prefer_memory(hwloc_topology_t topology, const struct bitmask *cpus)
{
    hwloc_cpuset_t set = to_cpuset(cpus);
    if (set) /* containers often forbid this; memory then comes from the node that first touches it */
        (void)hwloc_set_membind(topology, set, HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_THREAD);
    hwloc_bitmap_free(set);
}

void binding_assign_threads(hwloc_topology_t topology, const struct bitmask *cpus, int threads, int *out)
{
    int placed = 0;
    for (int nth = 0, before = -1; placed < threads && placed > before; nth++) {
        before = placed;
        hwloc_obj_t core = NULL;
        int sibling = 0;
        for (hwloc_obj_t each = NULL;
             placed < threads && (each = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, each));) {
            if (each->os_index >= BITMASK_BITS || !bitmask_has(cpus, (int)each->os_index))
                continue;
            sibling = core && each->parent == core && core->type == HWLOC_OBJ_CORE ? sibling + 1 : 0;
            core = each->parent;
            if (sibling == nth)
                out[placed++] = (int)each->os_index;
        }
    }
    for (int i = placed; i < threads; i++)
        out[i] = placed > 0 ? out[i % placed] : -1;
}

size_t binding_cache_size(hwloc_topology_t topology, int cpu)
{
    hwloc_obj_t processor = hwloc_get_pu_obj_by_os_index(topology, (unsigned)cpu);
    hwloc_obj_t cache = processor ? hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_L2CACHE, processor) : NULL;
    int cores = cache ? hwloc_get_nbobjs_inside_cpuset_by_type(topology, cache->cpuset, HWLOC_OBJ_CORE) : 0;
    return cores > 0 ? cache->attr->cache.size / (size_t)cores : 0;
}
