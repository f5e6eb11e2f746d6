#include "launcher/placement/report.h"

#include "base/json.h"
#include "launcher/placement/pipeline_stages.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static json_t *list_bits(const struct bitmask *mask)
{
    json_t *list = json_array();
    for (int bit = 0; bit < BITMASK_BITS; bit++)
        if (bitmask_has(mask, bit))
            json_list_add(&list, json_integer(bit));
    return list;
}

static json_t *list_range(struct range range)
{
    json_t *list = json_array();
    for (int i = range.first; i < range_end(range); i++)
        json_list_add(&list, json_integer(i));
    return list;
}

static json_t *describe_rank(const struct rank_placement *placement, const struct options *options, int rank)
{
    const struct placed_rank *placed = &placement->ranks[rank];
    const struct host *host = &placement->hosts[placed->host];
    struct bitmask nodes = {0};
    for (const struct processor *each = host->processors; each < host->processors + host->processor_count; each++)
        if (bitmask_has(&placed->cpus, each->os_index) && each->locality.path[LEVEL_NUMA] >= 0)
            bitmask_add(&nodes, each->locality.path[LEVEL_NUMA] % BITMASK_BITS);
    json_t *gpus = json_array();
    for (int i = 0; i < host->gpu_count; i++)
        if (placed->gpus >> i & 1)
            json_list_add(&gpus, json_string(host->gpus[i].address));
    bool is_head = rank == 0;
    return json_pack(
        "{si ss ss so? ss? so so so si so* so* so* so*}", "rank", rank, "role", is_head ? "head" : "worker", "host",
        host->name, "replica",
        is_head ? NULL : json_integer(placement->groups[placed->group].first_replica + placed->replica), "group",
        placed->group < 0 ? NULL : options->groups[placed->group].name, "cpus", list_bits(&placed->cpus), "gpus", gpus,
        "numa_nodes", list_bits(&nodes), "threads", placed->threads, "memory",
        placed->needed_memory ? json_integer((json_int_t)placed->needed_memory) : NULL, "pid",
        placed->pid ? json_integer(placed->pid) : NULL, "stage", placed->group < 0 ? NULL : json_integer(placed->stage),
        "layers", placed->layers.count ? list_range(placed->layers) : NULL);
}

static json_t *describe_replica(const struct rank_placement *placement, const struct options *options,
                                struct engine *engine, int group, int replica)
{
    const struct placed_group *placed = &placement->groups[group];
    const char *model = options->groups[group].model;
    json_t *ranks = json_array();
    for (int i = 0; i < placed->layout.ranks_per_replica; i++)
        json_list_add(&ranks, json_integer(placed->layout.ranks[replica * placed->layout.ranks_per_replica + i]));
    const size_t *sizes = placed->lora_sizes;
    json_t *lora = sizes[0] ? json_pack("{sI sI sI}", "attn", (json_int_t)sizes[0], "mlp", (json_int_t)sizes[1],
                                        "unembed", (json_int_t)sizes[2])
                            : NULL;
    return json_pack(
        "{si ss ss* ss* so si so*}", "index", placed->first_replica + replica, "group", options->groups[group].name,
        "state", engine ? replica_state_names[engine_replica_state(engine, group, replica)] : NULL, "model",
        model[0] ? model : NULL, "ranks", ranks, "stages", placed->layout.stages, "lora_parameters_per_rank", lora);
}

json_t *report_make(const struct rank_placement *placement, const struct options *options, struct engine *engine)
{
    json_t *ranks = json_array(), *replicas = json_array(), *warnings = json_array();
    bool shares_cores = false;
    for (int rank = 0; rank < placement->rank_count; rank++) {
        json_list_add(&ranks, describe_rank(placement, options, rank));
        shares_cores = shares_cores || placement->ranks[rank].shares_cores;
    }
    for (int group = 0; group < options->group_count; group++)
        for (int replica = 0; replica < placement->groups[group].layout.replicas; replica++)
            json_list_add(&replicas, describe_replica(placement, options, engine, group, replica));
    for (int group = 0; group < options->group_count; group++)
        if (placement->groups[group].layout.stages % pipeline_stages_for_hosts(placement, group) != 0)
            json_list_add(&warnings, json_sprintf("in group %s, ranks on different hosts split the same layers, so "
                                                  "each layer waits for the network: see --pipeline-stages",
                                                  options->groups[group].name));
    if (shares_cores)
        json_list_add(&warnings, json_string("a host has more workers than the job has cores there, so they share"));
    for (const struct host *host = placement->hosts; host < placement->hosts + placement->host_count; host++) {
        if (host->bound_by_mpirun && host->processor_count < host->installed_processors) {
            json_list_add(&warnings, json_sprintf("mpirun has bound the ranks on %s to %d of its %d processors: to use "
                                                  "the others, give it --bind-to none",
                                                  host->name, host->processor_count, host->installed_processors));
            break;
        }
    }
    return json_pack("{so so so}", "ranks", ranks, "replicas", replicas, "warnings", warnings);
}
