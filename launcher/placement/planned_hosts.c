#include "launcher/placement/planned_hosts.h"

#include "base/text.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/sizing.h"
#include "launcher/placement/visible_gpus.h"

#define IMAGINARY_CORES 256
#define IMAGINARY_MEMORY ((int64_t)1 << 46)

static void imagine_host(int gpus, struct host *host)
{
    host->memory = IMAGINARY_MEMORY;
    host->processor_count = host->installed_processors = IMAGINARY_CORES;
    for (int16_t i = 0; i < IMAGINARY_CORES; i++)
        host->processors[i] = (struct processor){{{[LEVEL_INNER] = i}}, i, i};
    host->gpu_count = gpus;
}

static bool read_hardware(const char *topology_file, struct planned_hardware *out, struct error *err)
{
    bool is_this_machine = !topology_file[0], bound;
    hwloc_topology_t topology = inventory_load(is_this_machine ? NULL : topology_file, err);
    if (!topology)
        return false;
    struct bitmask allowed;
    inventory_own_processors(topology, &allowed, &bound);
    inventory_describe(topology, is_this_machine ? &allowed : NULL, &out->host);
    hwloc_topology_destroy(topology);
    if (is_this_machine) {
        inventory_own_name(out->host.name);
        out->host.memory = inventory_own_memory(out->host.memory);
        out->visible_gpus = visible_gpus_find(&out->host);
    }
    return true;
}

bool planned_hosts_describe(const struct options *options, struct planned_hardware *out, struct error *err)
{
    *out = (struct planned_hardware){
        .host.name = "host",
        .visible_gpus = UINT64_MAX,
        .is_imaginary = !options->topology[0] && (options->gpu_memory || options->gpus_per_host),
    };
    if (!out->is_imaginary && !read_hardware(options->topology, out, err))
        return false;
    out->gpus_per_host = options->gpus_per_host ? options->gpus_per_host
                         : out->host.gpu_count  ? out->host.gpu_count
                                                : DEFAULT_GPUS_PER_HOST;
    if (out->is_imaginary)
        imagine_host(out->gpus_per_host, &out->host);
    return true;
}

bool planned_hosts_list(const struct options *options, struct hostlist *hosts, struct error *err)
{
    if (options->hosts[0])
        return hostlist_parse(hosts, options->hosts, err) || fail_within(err, "--hosts");
    for (int i = 0; i < options->host_rule_count; i++)
        if (!hostlist_parse(hosts, options->host_rules[i].hosts, err))
            return false;
    return true;
}

/* Returns how many of a replica's ranks to keep on one host: all, or a stage, or else an even share. */
static int ranks_together(const struct group_settings *group, int gpus)
{
    int ranks = group->ranks_per_replica, stage = ranks / MAX(group->pipeline_stages, 1);
    return ranks <= gpus ? ranks : stage <= gpus ? stage : CEIL_DIV(ranks, CEIL_DIV(ranks, gpus));
}

/* Adds workers to the last host, or to a new one if that has too few GPUs left. */
static bool add_workers(struct hostlist *hosts, int workers, int gpus, struct error *err)
{
    struct listed_host *last = hosts->count > 0 ? &hosts->hosts[hosts->count - 1] : NULL;
    if (last && last->ranks + workers <= gpus) {
        last->ranks += workers;
        return true;
    }
    char name[HOST_NAME_SIZE];
    text_format(name, sizeof name, "host%d", hosts->count + 1);
    return hostlist_add(hosts, name, workers, err);
}

bool planned_hosts_add(const struct options *options, const struct planned_hardware *hardware, int ranks,
                       bool one_gpu_each, struct hostlist *hosts, struct error *err)
{
    int replicas[MAX_GROUPS], gpus = hardware->gpus_per_host;
    if (!one_gpu_each || ranks - 1 <= gpus)
        return hostlist_add(hosts, hardware->host.name, ranks, err);
    if (!sizing_replicas(options, ranks, replicas, err))
        return false;
    for (int i = 0; i < options->group_count; i++) {
        int together = ranks_together(&options->groups[i], gpus);
        for (int replica = 0; replica < replicas[i]; replica++)
            for (int left = options->groups[i].ranks_per_replica; left > 0; left -= together)
                if (!add_workers(hosts, MIN(left, together), gpus, err))
                    return false;
    }
    hosts->hosts[0].ranks++; /* the head */
    return true;
}

bool planned_hosts_place(const struct options *options, const struct planned_hardware *hardware,
                         const struct hostlist *hosts, int ranks, struct rank_placement *out, struct error *err)
{
    if (!rank_placement_init(out, hosts->count, ranks, err))
        return false;
    for (int host = 0, rank = 0; host < hosts->count; host++) {
        out->hosts[host] = hardware->host;
        text_copy(out->hosts[host].name, HOST_NAME_SIZE, hosts->hosts[host].name);
        for (int i = 0; i < hosts->hosts[host].ranks; i++)
            out->ranks[rank++] = (struct placed_rank){.host = host, .visible_gpus = hardware->visible_gpus};
    }
    return rank_placement_compute(out, options, err);
}
