/* What the job has on each host. The first rank of a host speaks for it. */
#include "collectives/collective.h"
#include "collectives/message.h"
#include "launcher/placement/visible_gpus.h"
#include "launcher/serve/binding.h"
#include "launcher/serve/rank.h"
#include "launcher/slurm.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct presence {
    int speaker, pid;
    uint64_t visible_gpus;
};

/* The job has whatever any of its ranks was given. The process is left free to run on all of that. */
static void describe_host(struct rank *rank, struct host *host, struct presence *presence)
{
    struct communicator *neighbours = communicator_split_by_host(rank->world);
    struct mask own, job = {0};
    inventory_own_processors(rank->topology, &own, &host->bound_by_mpirun);
    collective_bitwise_or(neighbours, own.words, job.words, sizeof own.words);
    *presence = (struct presence){collective_minimum(neighbours, communicator_rank(rank->world)), getpid()};
    communicator_destroy(neighbours);

    inventory_own_name(host->name);
    inventory_describe(rank->topology, &job, host);
    host->memory = inventory_own_memory(host->memory);
    presence->visible_gpus = visible_gpus_find(host);
    (void)binding_confine(rank->topology, &job, true);
}

static void collect_hosts(struct rank *rank, const struct host *own, const struct presence *presences)
{
    struct seating *seating = &rank->seating;
    struct buffer bytes = {0};
    for (int i = 0, hosts = 0; i < seating->rank_count; i++) {
        bool speaks = presences[i].speaker == i;
        int host = speaks ? hosts++ : seating->seats[presences[i].speaker].host;
        seating->seats[i] = (struct seat){host, presences[i].pid, presences[i].visible_gpus};
        if (speaks && i > 0 && (message_receive(rank->world, i, TAG_REPORT, &bytes) != i || bytes.size != sizeof *own))
            world_abort("rank %d runs another build of tinkerd than the head", i);
        if (speaks)
            memcpy(&seating->hosts[host], bytes.data ? bytes.data : (const void *)own, sizeof *own);
    }
    buffer_free(&bytes);
    slurm_describe_hosts(seating->hosts, seating->host_count);
}

bool survey_hosts(struct rank *rank, struct error *err)
{
    int me = communicator_rank(rank->world), ranks = communicator_size(rank->world), hosts = 0;
    struct host *host = memory_new(1, sizeof *host, err);
    struct presence own, *presences = memory_new((size_t)ranks, sizeof own, err);
    rank->topology = inventory_load(NULL, err);
    bool ok = host && presences && rank->topology;
    ok = collective_agree(rank->world, ok, err) && ok;
    if (ok) {
        describe_host(rank, host, &own);
        collective_all_gather(rank->world, &own, sizeof own, presences);
        for (int i = 0; i < ranks; i++)
            hosts += presences[i].speaker == i;
        ok = collective_agree(rank->world, me > 0 || seating_init(&rank->seating, hosts, ranks, err), err);
    }
    if (ok && me == 0)
        collect_hosts(rank, host, presences);
    else if (ok && own.speaker == me)
        message_send(rank->world, 0, TAG_REPORT, host, sizeof *host);
    free(presences);
    free(host);
    return ok;
}
