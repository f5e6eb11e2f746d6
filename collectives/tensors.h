/* Collectives on tensors in a device's memory. They go over MPI, unless the communicator is attached to a fabric. On a
 * fabric, sums, gathers and broadcasts neither wait nor allocate, so a graph may record them. */
#pragma once

#include "collectives/collective.h"
#include "collectives/transport.h"

/* Collective. Communicators that are made from this one are attached too. It must be detached, or they destroyed,
 * before the device is. */
bool tensors_attach(struct communicator *communicator, struct device *device, const struct transport *transport,
                    struct error *err);

/* Has only the communicators that are made from this one attached. It carries no tensors itself, and takes no memory.
 */
void tensors_attach_children(struct communicator *communicator, struct device *device,
                             const struct transport *transport);

/* Collective, as destroying an attached communicator therefore is. Graphs that recorded its transfers must be gone. */
void tensors_detach(struct communicator *communicator);

/* The bytes of each rank's device that one attached communicator of so many ranks takes. */
size_t tensors_transport_memory(int ranks);

/* Replaces `data` with its sum over the ranks, added in fp32 in rank order and rounded once. The all-reduces of MPI and
 * NCCL pick an order by the size of the message, which would make a token's bits depend on its batch. Only a fabric
 * takes bf16. */
void tensors_sum(struct communicator *communicator, void *data, enum dtype dtype, size_t count);

/* Rank r has `size` bytes at data + r * size, and rank 0 gets them all at those places. */
void tensors_gather(struct communicator *communicator, void *data, size_t size);

/* From rank 0. */
void tensors_broadcast(struct communicator *communicator, float *data, size_t count);

/* Collective. Returns when all ranks' transfers are over. */
void tensors_barrier(struct communicator *communicator);

/* Whether no transfer of this process has failed on the way. Any thread may ask. */
bool tensors_are_healthy(struct error *err);
