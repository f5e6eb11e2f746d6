/* tinkerd plan: prints the rank placement and memory budgets of a job, without starting it. */
#include "base/text.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/pipeline_stages.h"
#include "launcher/placement/report.h"
#include "launcher/placement/sizing.h"
#include "launcher/placement/visible_gpus.h"
#include "launcher/print.h"
#include "launcher/subcommands.h"
#include "model/files/config_file.h"
#include "model/files/hub.h"
#include "model/files/load_plan.h"

#include <stdlib.h>

/* Lists the hosts of --hosts, or else those that the configuration file names, or else a single host. */
static bool list_hosts(const struct options *options, struct hostlist *hosts, struct error *err)
{
    if (options->hosts[0])
        return hostlist_parse(hosts, options->hosts, err) || fail_within(err, "--hosts");
    for (int i = 0; i < options->host_rule_count; i++)
        if (!hostlist_parse(hosts, options->host_rules[i].hosts, err))
            return false;
    char name[HOST_NAME_SIZE] = "host";
    if (!options->topology[0])
        inventory_own_name(name);
    return hosts->count > 0 || hostlist_add(hosts, name, 0, err);
}

/* Gives every host the hardware of --topology, or else that of this machine. */
static bool describe_hosts(const struct options *options, const struct hostlist *hosts,
                           struct rank_placement *placement, struct error *err)
{
    bool is_this_machine = !options->topology[0], bound;
    hwloc_topology_t topology = inventory_load(is_this_machine ? NULL : options->topology, err);
    if (!topology)
        return false;
    struct host *first = placement->hosts;
    struct bitmask allowed;
    inventory_own_processors(topology, &allowed, &bound);
    inventory_describe(topology, is_this_machine ? &allowed : NULL, first);
    hwloc_topology_destroy(topology);
    if (is_this_machine)
        first->memory = inventory_own_memory(first->memory);
    uint64_t gpus = is_this_machine ? visible_gpus_find(first) : UINT64_MAX;
    for (int host = 0, rank = 0; host < hosts->count; host++) {
        placement->hosts[host] = *first;
        text_copy(placement->hosts[host].name, HOST_NAME_SIZE, hosts->hosts[host].name);
        for (int i = 0; i < hosts->hosts[host].ranks; i++)
            placement->ranks[rank++] = (struct placed_rank){.host = host, .visible_gpus = gpus};
    }
    return true;
}

/* Assigns the memory budgets, if every group has a model. Only each model's config.json is needed, and the index
 * of its weights is checked if it is there. */
static bool plan_memory(struct rank_placement *placement, const struct options *options, struct error *err)
{
    static struct model_config configs[MAX_GROUPS];
    static struct hub hub;
    enum hub_files files = options->random_weights ? HUB_CONFIG : HUB_DESCRIPTIONS;
    for (int i = 0; i < options->group_count; i++) {
        struct model_location location = {0};
        if (!options->groups[i].model[0])
            return true;
        if (!hub_from_environment(&hub, err) ||
            !hub_locate(&hub, options->groups[i].model, options->groups[i].revision, files, &location, err) ||
            !config_file_read(location.directory, &configs[i], err) ||
            (files == HUB_DESCRIPTIONS && !load_plan_check_index(location.directory, &configs[i], err)))
            return false;
    }
    return pipeline_stages_fit(placement, options, configs, err);
}

bool subcommand_plan(const struct options *options, struct error *err)
{
    static struct rank_placement placement;
    struct hostlist hosts = {0};
    int ranks;
    bool ok = list_hosts(options, &hosts, err) && sizing_ranks(options, &hosts, &ranks, err) &&
              rank_placement_init(&placement, hosts.count, ranks, err) &&
              describe_hosts(options, &hosts, &placement, err) && rank_placement_compute(&placement, options, err) &&
              plan_memory(&placement, options, err);
    json_t *report = ok ? report_make(&placement, options, NULL) : NULL;
    if (report)
        print_report(report, options->json);
    json_decref(report);
    rank_placement_free(&placement);
    hostlist_free(&hosts);
    return ok && (report || fail(err, ERROR_SERVER, "out of memory"));
}
