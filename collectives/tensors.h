/* Collective operations on tensors in device memory. They go over MPI, which suits the CPU, unless the communicator is
 * "attached" to a transport such as NCCL. With a transport, sums, gathers and broadcasts neither wait nor allocate, so
 * a graph can record them. Here "rank 0" is the first rank of the communicator. */
#pragma once

#include "collectives/collective.h"
#include "collectives/transport.h"

/* Attaches a communicator to a transport, and connects all pairs of its ranks. The call is collective, and does nothing
 * if `transport` is NULL or there is only one rank. It must be detached before the device is destroyed. */
bool tensors_attach(struct communicator *communicator, struct device *device, const struct transport *transport,
                    struct error *err);

/* Has the children that communicator_split or communicator_subset make later attached as "chains", in which only
 * neighbouring ranks are connected. They suit tensors_chain_sum, and tensors_send_receive between neighbours, and must
 * be destroyed before the device is. The communicator itself takes no device memory, and must not carry tensors. */
void tensors_attach_children(struct communicator *communicator, struct device *device,
                             const struct transport *transport);

/* Detaches a communicator from its transport. The call is collective, and so is destroying an attached communicator.
 * Graphs that recorded its transfers must be destroyed first. */
void tensors_detach(struct communicator *communicator);

/* These return the bytes of device memory that an attached communicator of `ranks` ranks takes on each of them: one in
 * which all pairs are connected, and a chain, in which only neighbours are. Its ranks are `spacing` GPUs apart, which
 * tells how many of them share a host. */
size_t tensors_transport_memory(int ranks, int spacing);
size_t tensors_chain_memory(int ranks, int spacing);

/* An all-reduce with a fixed order: replaces `data` with its sum over the ranks, added in fp32 in rank order and
 * rounded once. The all-reduces of MPI and NCCL choose their order by the message's size, which would make a token's
 * bits depend on its batch. bf16 needs a transport. */
void tensors_sum(struct communicator *communicator, void *data, enum dtype dtype, size_t count);

/* The same sum, to the bit, for a large array and any number of ranks. A rank talks only to its two neighbours, and
 * sends and receives the array at most twice. A ring or a tree would cost as much, but the order of its additions would
 * depend on an element's position, or on which ranks take part. */
void tensors_chain_sum(struct communicator *communicator, float *data, size_t count);

struct byte_range {
    char *start;
    size_t size;
};

/* Returns one rank's part of `size` bytes that are split among `ranks`. The parts are tensors_part_stride bytes apart,
 * so the last ones may be short or empty. */
struct byte_range tensors_part(void *data, size_t size, int rank, int ranks);
size_t tensors_part_stride(size_t size, int ranks);

/* Gathers in place: each rank has its own tensors_part of `data`, and gets all the others. */
void tensors_all_gather(struct communicator *communicator, void *data, size_t size);

/* Sends to one rank and receives from one at the same time. An empty range is left out, and its rank is ignored. Only
 * those ranks make the call, with ranges of matching sizes. */
void tensors_send_receive(struct communicator *communicator, int receiver, struct byte_range sent, int sender,
                          struct byte_range received);

/* Gathers to rank 0 in place: each rank r has `size` bytes at data + r * size, and rank 0 gets them at that offset. */
void tensors_gather(struct communicator *communicator, void *data, size_t size);

/* Copies rank 0's `data` to every rank. */
void tensors_broadcast(struct communicator *communicator, float *data, size_t count);

/* Returns when all ranks have made this call, and their transfers have finished. */
void tensors_barrier(struct communicator *communicator);

/* Fails if any asynchronous transfer of this process has failed. Any thread may call it. */
bool tensors_are_healthy(struct error *err);

/* Returns whether the device is inside a tensors_send_receive right now, and so waits for another rank. The thread that
 * queues the device's work cannot tell, since it runs ahead. Any thread may call it. */
bool tensors_device_is_waiting(void);
