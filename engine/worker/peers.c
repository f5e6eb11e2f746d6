#include "engine/worker/peers.h"

#include "base/memory.h"

#include <stdlib.h>

void peers_init(struct peers *peers, struct communicator *group, int replica_size)
{
    int replicas = communicator_size(group) / replica_size, place = communicator_rank(group) % replica_size;
    struct error err;
    *peers = (struct peers){group, replica_size, communicator_split(group, place, 0),
                            memory_new((size_t)replicas, sizeof *peers->ranks, &err)};
    if (!peers->ranks)
        world_abort("%s", err.message);
    for (int i = 0; i < replicas; i++)
        peers->ranks[i] = i * replica_size + place;
}

void peers_set(struct peers *peers, const int *replicas, int count)
{
    int own = communicator_rank(peers->group);
    bool is_awake = false;
    for (int i = 0; i < count; i++) {
        peers->ranks[i] = replicas[i] * peers->replica_size + own % peers->replica_size;
        is_awake = is_awake || peers->ranks[i] == own;
    }
    communicator_destroy(peers->chain);
    peers->chain = is_awake ? communicator_subset(peers->group, peers->ranks, count) : NULL;
}

void peers_free(struct peers *peers)
{
    communicator_destroy(peers->chain);
    free(peers->ranks);
}
