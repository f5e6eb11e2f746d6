/* Operations that every rank of a communicator must enter, in the same order. */
#pragma once

#include "collectives/world.h"

#include <stddef.h>

/* From rank 0. */
void collective_broadcast(struct communicator *communicator, void *data, size_t size);

/* Each rank gets its own `size` bytes of what rank 0 has. */
void collective_scatter(struct communicator *communicator, const void *all, size_t size, void *mine);

/* Every rank gets everyone's `size` bytes, in rank order. */
void collective_all_gather(struct communicator *communicator, const void *mine, size_t size, void *all);

int collective_minimum(struct communicator *communicator, int value);

/* The bitwise or of everyone's `size` bytes. */
void collective_bitwise_or(struct communicator *communicator, const void *mine, void *all, size_t size);

/* Whether every rank is `ok`. If not, all get the error of the first that is not. */
bool collective_agree(struct communicator *communicator, bool ok, struct error *err);
