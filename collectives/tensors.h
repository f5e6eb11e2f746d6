/* Collectives on tensors in a device's memory. They go over MPI, unless the communicator has a fabric. */
#pragma once

#include "collectives/collective.h"
#include "collectives/fabric.h"

/* Collective. Communicators that are made from this one get the fabric too. It must be detached, or they destroyed,
 * before the device is. */
bool tensors_attach(struct communicator *communicator, struct device *device, const struct fabric *fabric,
                    struct error *err);
void tensors_detach(struct communicator *communicator);

/* Replaces `data` with its sum over the ranks, added in rank order. The all-reduces of MPI and NCCL pick an order by
 * the size of the message, which would make a token's bits depend on its batch. */
void tensors_sum(struct communicator *communicator, float *data, size_t count);

/* From rank 0. */
void tensors_broadcast(struct communicator *communicator, float *data, size_t count);

/* Collective. Returns when all ranks' transfers are over, so that any of them may leave. */
void tensors_settle(struct communicator *communicator);

/* Whether no transfer of this process has failed on the way. Any thread may ask. */
bool tensors_are_sound(struct error *err);
