#include "launcher/supervise/first_job.h"

#include "base/log.h"
#include "base/text.h"
#include "launcher/devices.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/sizing.h"
#include "launcher/placement/visible_gpus.h"
#include "launcher/slurm.h"

#include <stdlib.h>

/* The GPUs that a job can have, and the workers that would use them all. */
struct gpu_workers {
    int gpus, workers;
    bool are_visible;      /* to the ranks that mpirun starts */
    struct hostlist hosts; /* in a Slurm job, its nodes, each with its workers as `ranks`; otherwise empty */
};

static int64_t gpus_per_worker(const struct group_settings *group)
{
    return group->has_bundle ? group->bundle.gpu : text_equal(group->device, "cpu") ? 0 : AMOUNT_ONE;
}

/* Returns how many workers a host's GPUs can take. A fraction of a GPU cannot come from two. */
static int workers_for(int gpus, int64_t per_worker)
{
    return (int)(per_worker < AMOUNT_ONE ? gpus * (AMOUNT_ONE / per_worker) : gpus * AMOUNT_ONE / per_worker);
}

/* As in a worker, the driver is asked only if no GPU shows on the PCI bus. */
static bool count_own_gpus(int *count, struct error *err)
{
    static struct host host;
    hwloc_topology_t topology = inventory_load(NULL, err);
    if (!topology)
        return false;
    inventory_describe(topology, NULL, &host);
    hwloc_topology_destroy(topology);
    *count = host.gpu_count > 0 ? __builtin_popcountll(visible_gpus_find(&host)) : devices_count_gpus();
    return true;
}

/* Counts the GPUs of the Slurm job, or else those of this machine. Fails if there are none, or if the options do not
 * say how many workers they take. The caller frees out->hosts in any case. */
static bool find_gpu_workers(const struct options *options, const struct forwarded_args *forwarded,
                             struct gpu_workers *out, struct error *err)
{
    int64_t per_worker = gpus_per_worker(options->groups);
    for (int i = 1; i < options->group_count; i++)
        if (gpus_per_worker(&options->groups[i]) != per_worker)
            return fail(err, ERROR_USER,
                        "the workers of groups %s and %s need different numbers of GPUs: give -n instead",
                        options->groups->name, options->groups[i].name);
    if (per_worker == 0)
        return fail(err, ERROR_USER, "group %s uses no GPUs: see its device and its bundle", options->groups->name);
    if (options->ranks || options->hosts[0] || mpirun_args_name_hosts(forwarded))
        return fail(err, ERROR_USER,
                    "it takes the place of -n and of a list of hosts; for several hosts outside Slurm, give each its "
                    "ranks, as in --hosts gpu1:9,gpu[2-4]:8");
    if (!(slurm_job() ? slurm_list_gpus(&out->hosts, err) : count_own_gpus(&out->gpus, err)))
        return false;
    out->workers = workers_for(out->gpus, per_worker);
    for (struct listed_host *node = out->hosts.hosts; node < out->hosts.hosts + out->hosts.count; node++) {
        out->gpus += node->ranks;
        node->ranks = workers_for(node->ranks, per_worker);
        out->workers += node->ranks;
    }
    return out->gpus > 0 || fail(err, ERROR_USER, "%s",
                                 slurm_job() ? "the Slurm job has no GPUs: ask for them, as with --gpus-per-node"
                                             : "this machine has no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides them");
}

static bool make_whole_replicas(const struct options *options, int workers)
{
    int replicas[MAX_GROUPS];
    struct error ignored;
    return workers > 0 && sizing_replicas(options, 1 + workers, replicas, &ignored);
}

static bool fail_without_whole_replicas(const struct options *options, const struct gpu_workers *found,
                                        struct error *err)
{
    int fewer = found->workers;
    while (fewer > 0 && !make_whole_replicas(options, fewer))
        fewer--;
    char groups[512] = "", advice[128] = "";
    sizing_describe_groups(options, groups, sizeof groups);
    const char *instead = options->all_gpus ? "--all-gpus=false " : ""; /* an sbatch template has that option */
    if (fewer > 0 && found->hosts.count > 1) /* with -n alone, mpirun would not place the ranks by the GPUs */
        text_format(advice, sizeof advice, ", or leave some idle with %s--hosts NODE:RANKS,... for %d ranks in all",
                    instead, 1 + fewer);
    else if (fewer > 0)
        text_format(advice, sizeof advice, ", or give %s-n %d to leave some idle", instead, 1 + fewer);
    return fail(err, ERROR_USER,
                "the job's %d GPU(s) take %d worker(s), which do not make whole replicas (%s): change "
                "--ranks-per-replica or the number of GPUs%s",
                found->gpus, found->workers, groups, advice);
}

/* The head is an extra rank on the first host, because it reserves nothing. `spec` takes over the hosts. */
static bool size_by_gpus(const struct options *options, struct gpu_workers *found, struct job_spec *spec,
                         struct error *err)
{
    if (!found->are_visible)
        return fail(err, ERROR_USER,
                    "Slurm has spread the job's %d GPUs unevenly, and mpirun cannot reach them all: ask for them with "
                    "--nodes and --gpus-per-node",
                    found->gpus);
    if (!make_whole_replicas(options, found->workers))
        return fail_without_whole_replicas(options, found, err);
    log_info("starting %d worker(s) for the job's %d GPU(s), and the head", found->workers, found->gpus);
    spec->ranks = 1 + found->workers;
    spec->hosts = found->hosts;
    found->hosts = (struct hostlist){0};
    if (spec->hosts.count > 0)
        spec->hosts.hosts[0].ranks++;
    return true;
}

/* In a Slurm job without -n or --hosts, each task is a worker. */
static bool size_by_options(struct options *options, struct job_spec *spec, struct error *err)
{
    const char *tasks = getenv("SLURM_NTASKS");
    if (!options->ranks && !options->hosts[0] && tasks)
        options->ranks = 1 + (int)strtol(tasks, NULL, 10);
    if (options->hosts[0] && !hostlist_parse(&spec->hosts, options->hosts, err))
        return fail_within(err, "--hosts");
    return sizing_ranks(options, &spec->hosts, &spec->ranks, err);
}

bool first_job_size(struct options *options, const struct forwarded_args *forwarded, struct job_spec *spec,
                    struct error *err)
{
    struct gpu_workers found = {.are_visible = slurm_restate_gpus()};
    bool has_gpus = find_gpu_workers(options, forwarded, &found, err), ok;
    if (options->all_gpus) {
        ok = has_gpus ? size_by_gpus(options, &found, spec, err) : fail_within(err, "--all-gpus");
    } else if (size_by_options(options, spec, err)) {
        ok = true;
        if (has_gpus && spec->ranks <= found.workers && make_whole_replicas(options, found.workers))
            log_warning("%d worker(s) leave some of the job's %d GPUs idle: --all-gpus would use them all",
                        spec->ranks - 1, found.gpus);
    } else {
        ok = has_gpus && size_by_gpus(options, &found, spec, err);
    }
    hostlist_free(&found.hosts);
    return ok;
}
