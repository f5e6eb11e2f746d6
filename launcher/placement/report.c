#include "launcher/placement/report.h"

#include "base/json.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static json_t *list_bits(const struct mask *mask)
{
    json_t *list = json_array();
    for (int bit = 0; bit < MASK_BITS; bit++)
        if (mask_has(mask, bit))
            json_list_add(&list, json_integer(bit));
    return list;
}

static json_t *describe_rank(const struct seating *seating, const struct options *options, int rank)
{
    const struct seat *seat = &seating->seats[rank];
    const struct host *host = &seating->hosts[seat->host];
    struct mask nodes = {0};
    for (const struct processor *each = host->processors; each < host->processors + host->processor_count; each++)
        if (mask_has(&seat->cpus, each->os_index) && each->locality.path[LEVEL_NUMA] >= 0)
            mask_add(&nodes, each->locality.path[LEVEL_NUMA] % MASK_BITS);
    json_t *gpus = json_array();
    for (int i = 0; i < host->gpu_count; i++)
        if (seat->gpus >> i & 1)
            json_list_add(&gpus, json_string(host->gpus[i].address));
    bool is_head = rank == 0;
    return json_pack("{si ss ss so? ss? so so so si so* so*}", "rank", rank, "role", is_head ? "head" : "worker",
                     "host", host->name, "replica",
                     is_head ? NULL : json_integer(seating->groups[seat->group].first_replica + seat->replica), "group",
                     seat->group < 0 ? NULL : options->groups[seat->group].name, "cpus", list_bits(&seat->cpus), "gpus",
                     gpus, "numa_nodes", list_bits(&nodes), "threads", seat->threads, "memory",
                     seat->needed_memory ? json_integer((json_int_t)seat->needed_memory) : NULL, "pid",
                     seat->pid ? json_integer(seat->pid) : NULL);
}

static json_t *describe_replica(const struct seating *seating, const struct options *options, struct engine *engine,
                                int group, int replica)
{
    const struct seated_group *seated = &seating->groups[group];
    const char *model = options->groups[group].model;
    json_t *ranks = json_array();
    for (int i = 0; i < seated->layout.ranks_per_replica; i++)
        json_list_add(&ranks, json_integer(seated->layout.ranks[replica * seated->layout.ranks_per_replica + i]));
    const size_t *sizes = seated->lora_sizes;
    json_t *lora = sizes[0] ? json_pack("{sI sI sI}", "attn", (json_int_t)sizes[0], "mlp", (json_int_t)sizes[1],
                                        "unembed", (json_int_t)sizes[2])
                            : NULL;
    return json_pack("{si ss ss* ss* so so*}", "index", seated->first_replica + replica, "group",
                     options->groups[group].name, "state",
                     engine ? replica_state_names[engine_replica_state(engine, group, replica)] : NULL, "model",
                     model[0] ? model : NULL, "ranks", ranks, "lora_parameters_per_rank", lora);
}

json_t *report_make(const struct seating *seating, const struct options *options, struct engine *engine)
{
    json_t *ranks = json_array(), *replicas = json_array(), *warnings = json_array();
    bool shares_cores = false;
    for (int rank = 0; rank < seating->rank_count; rank++) {
        json_list_add(&ranks, describe_rank(seating, options, rank));
        shares_cores = shares_cores || seating->seats[rank].shares_cores;
    }
    for (int group = 0; group < options->group_count; group++)
        for (int replica = 0; replica < seating->groups[group].layout.replicas; replica++)
            json_list_add(&replicas, describe_replica(seating, options, engine, group, replica));
    if (shares_cores)
        json_list_add(&warnings, json_string("a host has more workers than the job has cores there, so they share"));
    for (const struct host *host = seating->hosts; host < seating->hosts + seating->host_count; host++) {
        if (host->bound_by_mpirun && host->processor_count < host->installed_processors) {
            json_list_add(&warnings, json_sprintf("mpirun has bound the ranks on %s to %d of its %d processors: to use "
                                                  "the others, give it --bind-to none",
                                                  host->name, host->processor_count, host->installed_processors));
            break;
        }
    }
    return json_pack("{so so so}", "ranks", ranks, "replicas", replicas, "warnings", warnings);
}
