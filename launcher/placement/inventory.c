#include "launcher/placement/inventory.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define NVIDIA 0x10de
#define DISPLAY_CLASS 0x03

hwloc_topology_t inventory_load(const char *xml, struct error *err)
{
    hwloc_topology_t topology = NULL;
    if (hwloc_topology_init(&topology) == 0 &&
        hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT) == 0 &&
        hwloc_topology_set_type_filter(topology, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_NONE) == 0 &&
        (!xml || hwloc_topology_set_xml(topology, xml) == 0) && hwloc_topology_load(topology) == 0)
        return topology;
    if (xml)
        error_set(err, ERROR_USER,
                  "%s is missing, or is not a topology that this hwloc reads: make one with lstopo --of xml", xml);
    else
        error_set_errno(err, "hwloc cannot read this host's topology");
    if (topology)
        hwloc_topology_destroy(topology);
    return NULL;
}

static int16_t ancestor_index(hwloc_topology_t topology, hwloc_obj_type_t type, hwloc_obj_t object, int fallback)
{
    hwloc_obj_t above = hwloc_get_ancestor_obj_by_type(topology, type, object);
    return (int16_t)(above ? (int)above->logical_index : fallback);
}

static struct locality locate_processor(hwloc_topology_t topology, hwloc_obj_t processor)
{
    return (struct locality){{
        ancestor_index(topology, HWLOC_OBJ_PACKAGE, processor, 0),
        (int16_t)hwloc_bitmap_first(processor->nodeset),
        ancestor_index(topology, HWLOC_OBJ_L3CACHE, processor, 0),
        ancestor_index(topology, HWLOC_OBJ_CORE, processor, (int)processor->logical_index),
    }};
}

/* hwloc shows a PCI switch as two levels of bridges: the upstream port, and below it a port for each device. */
static struct locality locate_gpu(hwloc_topology_t topology, hwloc_obj_t device)
{
    hwloc_obj_t near = hwloc_get_non_io_ancestor_obj(topology, device);
    hwloc_obj_t processor = hwloc_get_next_obj_covering_cpuset_by_type(topology, near->cpuset, HWLOC_OBJ_PU, NULL);
    struct locality locality = processor ? locate_processor(topology, processor) : (struct locality){{-1, -1}};
    hwloc_obj_t inner = device, outer = device;
    for (int up = 0; up < 2 && inner->parent->type == HWLOC_OBJ_BRIDGE; up++)
        inner = inner->parent;
    while (outer->parent->type == HWLOC_OBJ_BRIDGE && outer->parent->parent->type == HWLOC_OBJ_BRIDGE)
        outer = outer->parent;
    locality.path[LEVEL_OUTER] = (int16_t)outer->gp_index;
    locality.path[LEVEL_INNER] = (int16_t)inner->gp_index;
    return locality;
}

void inventory_describe(hwloc_topology_t topology, const struct bitmask *allowed, struct host *host)
{
    host->memory = (int64_t)hwloc_get_root_obj(topology)->total_memory;
    host->installed_processors = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU);
    host->processor_count = host->gpu_count = 0;
    for (hwloc_obj_t each = NULL; (each = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, each));)
        if (host->processor_count < MAX_PROCESSORS && each->os_index < BITMASK_BITS &&
            (!allowed || bitmask_has(allowed, (int)each->os_index)))
            host->processors[host->processor_count++] = (struct processor){
                locate_processor(topology, each), (int16_t)each->os_index, (int16_t)each->logical_index};
    for (hwloc_obj_t each = NULL; host->gpu_count < MAX_GPUS && (each = hwloc_get_next_pcidev(topology, each));) {
        const struct hwloc_pcidev_attr_s *pci = &each->attr->pcidev;
        if (pci->vendor_id != NVIDIA || pci->class_id >> 8 != DISPLAY_CLASS)
            continue;
        struct gpu *gpu = &host->gpus[host->gpu_count++];
        gpu->locality = locate_gpu(topology, each);
        text_format(gpu->address, sizeof gpu->address, "%04x:%02x:%02x.%x", pci->domain, pci->bus, pci->dev, pci->func);
    }
}

void inventory_own_name(char name[HOST_NAME_SIZE])
{
    const char *node = getenv("SLURMD_NODENAME");
    if (node)
        text_copy(name, HOST_NAME_SIZE, node);
    else if (gethostname(name, HOST_NAME_SIZE - 1) != 0)
        text_copy(name, HOST_NAME_SIZE, "localhost");
}

/* Returns whether mpirun has applied its default binding, which confines each rank to one core or socket and suits
 * only programs without threads. The job's real processors are then those of the parent process: mpirun or its
 * daemon. */
static bool is_bound_by_default(void)
{
    static const char *const binding_variables[] = {
        "OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
        "OMPI_MCA_hwloc_base_cpu_set",        "OMPI_MCA_orte_rankfile",
        "OMPI_MCA_rmaps_base_cpus_per_rank",  "PRTE_MCA_hwloc_default_binding_policy",
        "PRTE_MCA_hwloc_default_cpu_list",
    };
    for (size_t i = 0; i < COUNT_OF(binding_variables); i++)
        if (getenv(binding_variables[i]))
            return false;
    const char *mapping = getenv("OMPI_MCA_rmaps_base_mapping_policy");
    return getenv("OMPI_COMM_WORLD_RANK") && !(mapping && strcasestr(mapping, "pe"));
}

void inventory_own_processors(hwloc_topology_t topology, struct bitmask *out, bool *bound)
{
    hwloc_const_cpuset_t allowed = hwloc_topology_get_allowed_cpuset(topology);
    hwloc_cpuset_t own = hwloc_bitmap_alloc();
    bool by_default = is_bound_by_default();
    bool known = own &&
                 hwloc_get_proc_cpubind(topology, by_default ? getppid() : getpid(), own, HWLOC_CPUBIND_THREAD) == 0 &&
                 hwloc_bitmap_and(own, own, allowed) == 0 && !hwloc_bitmap_iszero(own);
    hwloc_bitmap_to_ulongs(known ? own : allowed, COUNT_OF(out->words), out->words);
    hwloc_bitmap_free(own);
    const char *policy = getenv("OMPI_MCA_hwloc_base_binding_policy");
    policy = policy ? policy : getenv("PRTE_MCA_hwloc_default_binding_policy");
    *bound = getenv("OMPI_COMM_WORLD_RANK") && !by_default && !(policy && text_starts_with(policy, "none"));
}

/* Returns the smallest of `lowest` and the memory limits of a cgroup and its ancestors. Slurm and containers grant
 * memory through these limits. */
static size_t min_cgroup_limit(const char *root, const char *group, const char *file, size_t lowest)
{
    char path[PATH_MAX];
    for (int length = (int)strcspn(group, "\n"); length >= 0; length--) {
        struct buffer text = {0};
        struct error ignored;
        if (strchr("/\n", group[length]) && file_path(path, &ignored, "%s%.*s/%s", root, length, group, file) &&
            file_read(path, &text, &ignored)) {
            size_t limit = strtoull((char *)text.data, NULL, 10); /* "max" gives 0 */
            lowest = limit > 0 ? MIN(limit, lowest) : lowest;
        }
        buffer_free(&text);
    }
    return lowest;
}

int64_t inventory_own_memory(int64_t installed)
{
    size_t memory = (size_t)installed;
    struct buffer groups = {0};
    struct error ignored;
    if (file_read("/proc/self/cgroup", &groups, &ignored)) {
        const char *unified = strstr((char *)groups.data, "::/"), *legacy = strstr((char *)groups.data, ":memory:/");
        if (unified)
            memory = min_cgroup_limit("/sys/fs/cgroup", strchr(unified, '/'), "memory.max", memory);
        if (legacy)
            memory = min_cgroup_limit("/sys/fs/cgroup/memory", strchr(legacy, '/'), "memory.limit_in_bytes", memory);
    }
    buffer_free(&groups);
    return (int64_t)memory;
}
