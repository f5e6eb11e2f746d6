/* A worker's "peers" are the ranks that have its place in each awake replica, itself included. They hold the same
 * slices of every adapter, so gradients are summed and adapters are handed on among them alone. */
#pragma once

#include "collectives/world.h"

struct peers {
    struct communicator *group; /* the group's ranks, replica after replica */
    int replica_size;
    struct communicator *chain; /* the peers, in the order of their replicas; NULL while this worker is parked */
    int *ranks;                 /* each one's rank in `group` */
};

/* Starts with all replicas awake. Collective over the group. */
void peers_init(struct peers *peers, struct communicator *group, int replica_size);

/* Sets the replicas that are awake, in rising order. Collective over those that were awake and those that will be. */
void peers_set(struct peers *peers, const int *replicas, int count);
void peers_free(struct peers *peers);
