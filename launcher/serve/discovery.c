/* Finds the job's hardware on each host, and collects it on the head. A host's lowest rank is its leader, and sends
 * the host's description. */
#include "collectives/collective.h"
#include "collectives/message.h"
#include "launcher/placement/visible_gpus.h"
#include "launcher/serve/binding.h"
#include "launcher/serve/rank.h"
#include "launcher/slurm.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct rank_info {
    int leader, pid; /* leader is the lowest rank on the same host */
    uint64_t visible_gpus;
};

/* The job's processors on a host are the union of those that its ranks were given. This process is unbound so that
 * it may run on all of them. The call is collective. */
static void describe_host(struct rank *rank, struct host *host, struct rank_info *info)
{
    struct communicator *host_ranks = communicator_split_by_host(rank->world);
    struct bitmask own, job = {0};
    inventory_own_processors(rank->topology, &own, &host->bound_by_mpirun);
    collective_bitwise_or(host_ranks, own.words, job.words, sizeof own.words);
    *info = (struct rank_info){collective_minimum(host_ranks, communicator_rank(rank->world)), getpid()};
    communicator_destroy(host_ranks);

    inventory_own_name(host->name);
    inventory_describe(rank->topology, &job, host);
    host->memory = inventory_own_memory(host->memory);
    info->visible_gpus = visible_gpus_find(host);
    (void)binding_set_affinity(rank->topology, &job, true);
}

static void collect_hosts(struct rank *rank, const struct host *own, const struct rank_info *infos)
{
    struct rank_placement *placement = &rank->placement;
    for (int i = 0, hosts = 0; i < placement->rank_count; i++) {
        bool is_leader = infos[i].leader == i;
        int host = is_leader ? hosts++ : placement->ranks[infos[i].leader].host;
        placement->ranks[i] = (struct placed_rank){host, infos[i].pid, infos[i].visible_gpus};
        if (i == 0)
            placement->hosts[host] = *own;
        else if (is_leader)
            message_receive_struct(rank->world, i, TAG_REPORT, &placement->hosts[host], sizeof *own);
    }
    slurm_describe_hosts(placement->hosts, placement->host_count);
}

bool rank_discover_hosts(struct rank *rank, struct error *err)
{
    int me = communicator_rank(rank->world), ranks = communicator_size(rank->world), hosts = 0;
    struct host *host = memory_new(1, sizeof *host, err);
    struct rank_info own, *infos = memory_new((size_t)ranks, sizeof own, err);
    rank->topology = inventory_load(NULL, err);
    bool ok = host && infos && rank->topology;
    ok = collective_agree(rank->world, ok, err) && ok;
    if (ok) {
        describe_host(rank, host, &own);
        collective_all_gather(rank->world, &own, sizeof own, infos);
        for (int i = 0; i < ranks; i++)
            hosts += infos[i].leader == i;
        ok = collective_agree(rank->world, me > 0 || rank_placement_init(&rank->placement, hosts, ranks, err), err);
    }
    if (ok && me == 0)
        collect_hosts(rank, host, infos);
    else if (ok && own.leader == me)
        message_send(rank->world, 0, TAG_REPORT, host, sizeof *host);
    free(infos);
    free(host);
    return ok;
}
