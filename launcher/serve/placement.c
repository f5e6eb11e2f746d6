#include "launcher/serve/placement.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "collectives/collective.h"
#include "launcher/serve/cores.h"

#define MASK_WORDS 128 /* of 64 processors each */

/* What a rank brings to its host. */
struct offer {
    unsigned long mask[MASK_WORDS];
    bool is_worker;
};

/* Unless told otherwise, mpirun confines each rank to one core or socket, which suits programs without threads. What
 * the job was really given is then what mpirun itself, or its daemon, may use. */
static bool is_bound_by_default(void)
{
    static const char *const wishes[] = {
        "OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
        "OMPI_MCA_hwloc_base_cpu_set",        "OMPI_MCA_orte_rankfile",
        "OMPI_MCA_rmaps_base_cpus_per_rank",  "PRTE_MCA_hwloc_default_binding_policy",
        "PRTE_MCA_hwloc_default_cpu_list",
    };
    for (size_t i = 0; i < COUNT_OF(wishes); i++)
        if (getenv(wishes[i]))
            return false;
    const char *mapping = getenv("OMPI_MCA_rmaps_base_mapping_policy");
    return getenv("OMPI_COMM_WORLD_RANK") && !(mapping && strcasestr(mapping, "pe"));
}

static void make_offer(struct placement *placement, struct offer *offer)
{
    pid_t process = is_bound_by_default() ? getppid() : getpid();
    if (hwloc_get_proc_cpubind(placement->topology, process, placement->cpuset, HWLOC_CPUBIND_THREAD) != 0)
        hwloc_bitmap_fill(placement->cpuset);
    hwloc_bitmap_and(placement->cpuset, placement->cpuset, hwloc_topology_get_allowed_cpuset(placement->topology));
    hwloc_bitmap_to_ulongs(placement->cpuset, MASK_WORDS, offer->mask);
}

/* The least limit on a control group and its ancestors, which is how Slurm and containers grant memory. */
static size_t least_limit(const char *root, const char *group, const char *file, size_t least)
{
    char path[PATH_MAX];
    for (int length = (int)strcspn(group, "\n"); length >= 0; length--) {
        struct buffer text = {0};
        struct error ignored;
        if (strchr("/\n", group[length]) && file_path(path, &ignored, "%s%.*s/%s", root, length, group, file) &&
            file_read(path, &text, &ignored)) {
            size_t limit = strtoull((char *)text.data, NULL, 10); /* "max" gives 0 */
            least = limit > 0 ? MIN(limit, least) : least;
        }
        buffer_free(&text);
    }
    return least;
}

static size_t usable_memory(void)
{
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    struct buffer groups = {0};
    struct error ignored;
    if (file_read("/proc/self/cgroup", &groups, &ignored)) {
        const char *unified = strstr((char *)groups.data, "::/"), *legacy = strstr((char *)groups.data, ":memory:/");
        if (unified)
            memory = least_limit("/sys/fs/cgroup", strchr(unified, '/'), "memory.max", memory);
        if (legacy)
            memory = least_limit("/sys/fs/cgroup/memory", strchr(legacy, '/'), "memory.limit_in_bytes", memory);
    }
    buffer_free(&groups);
    return memory;
}

/* The workers of a host divide all that its ranks were given. The head reserves nothing. */
static bool take_share(struct placement *placement, struct communicator *host, const struct offer *offers, int threads,
                       struct error *err)
{
    struct placement_summary *summary = &placement->summary;
    unsigned long mask[MASK_WORDS] = {0};
    int me = communicator_rank(host), index = 0;
    for (int rank = 0; rank < communicator_size(host); rank++) {
        for (int word = 0; word < MASK_WORDS; word++)
            mask[word] |= offers[rank].mask[word];
        summary->host_workers += offers[rank].is_worker;
        index += offers[rank].is_worker && rank < me;
    }
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (!allowed || hwloc_bitmap_from_ulongs(allowed, MASK_WORDS, mask) != 0 ||
        hwloc_bitmap_copy(placement->cpuset, allowed) != 0) {
        hwloc_bitmap_free(allowed);
        return fail(err, ERROR_SERVER, "out of memory");
    }
    (void)hwloc_set_cpubind(placement->topology, allowed, HWLOC_CPUBIND_PROCESS);
    if (offers[me].is_worker)
        summary->shares_cores =
            !cores_deal(placement->topology, allowed, index, summary->host_workers, placement->cpuset);
    hwloc_bitmap_free(allowed);

    hwloc_bitmap_list_snprintf(summary->cpus, sizeof summary->cpus, placement->cpuset);
    summary->threads = threads ? threads : MAX(cores_count(placement->topology, placement->cpuset), 1);
    placement->cache_size = cores_cache_size(placement->topology, placement->cpuset);
    placement->thread_cpus = memory_new((size_t)summary->threads, sizeof *placement->thread_cpus, err);
    if (placement->thread_cpus)
        cores_for_threads(placement->topology, placement->cpuset, summary->threads, placement->thread_cpus);
    return placement->thread_cpus != NULL;
}

bool placement_make(struct placement *placement, struct communicator *world, bool is_worker, int threads,
                    size_t host_memory, struct error *err)
{
    *placement = (struct placement){.summary.host_memory = host_memory ? host_memory : usable_memory(),
                                    .cpuset = hwloc_bitmap_alloc()};
    gethostname(placement->summary.host, sizeof placement->summary.host - 1);
    struct communicator *host = communicator_split_by_host(world);
    struct offer mine = {.is_worker = is_worker},
                 *offers = memory_new((size_t)communicator_size(host), sizeof *offers, err);
    bool ok = offers && ((placement->cpuset && hwloc_topology_init(&placement->topology) == 0 &&
                          hwloc_topology_load(placement->topology) == 0) ||
                         fail_errno(err, "hwloc cannot read the topology of %s", placement->summary.host));
    if (collective_agree(world, ok, err) && ok) {
        make_offer(placement, &mine);
        collective_gather(host, &mine, sizeof mine, offers);
        ok = collective_agree(world, take_share(placement, host, offers, threads, err), err);
    } else {
        ok = false;
    }
    free(offers);
    communicator_destroy(host);
    return ok;
}

void placement_free(struct placement *placement)
{
    if (placement->topology)
        hwloc_topology_destroy(placement->topology);
    hwloc_bitmap_free(placement->cpuset);
    free(placement->thread_cpus);
}

void placement_bind(const struct placement *placement, bool whole_process)
{
    struct error err;
    if (hwloc_set_cpubind(placement->topology, placement->cpuset,
                          whole_process ? HWLOC_CPUBIND_PROCESS : HWLOC_CPUBIND_THREAD) != 0) {
        error_set_errno(&err, "cannot bind a worker to processors %s of %s", placement->summary.cpus,
                        placement->summary.host);
        log_warning("%s", err.message);
    }
}
