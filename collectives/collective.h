/* Collective operations on host memory. Every rank of the communicator must make the same calls in the same order. Here
 * "rank 0" is the first rank of the communicator. */
#pragma once

#include "collectives/world.h"

#include <stddef.h>

/* These copy `data`, of any size, to every rank: from rank 0, and from `root`. */
void collective_broadcast(struct communicator *communicator, void *data, size_t size);
void collective_broadcast_from(struct communicator *communicator, int root, void *data, size_t size);

/* Copies `size` bytes from all + r * size on rank 0 to `mine` on each rank r. */
void collective_scatter(struct communicator *communicator, const void *all, size_t size, void *mine);

/* Sets `all` on every rank to the `size` bytes of each rank's `mine`, in rank order. */
void collective_all_gather(struct communicator *communicator, const void *mine, size_t size, void *all);

/* These return the minimum and the maximum of all ranks' values. */
int collective_minimum(struct communicator *communicator, int value);
int collective_maximum(struct communicator *communicator, int value);

/* Sets `all` on every rank to the bitwise OR of the `size` bytes of each rank's `mine`. */
void collective_bitwise_or(struct communicator *communicator, const void *mine, void *all, size_t size);

/* Returns true if `ok` is true on every rank. Otherwise every rank's `err` becomes that of the lowest rank that
 * failed. */
bool collective_agree(struct communicator *communicator, bool ok, struct error *err);
