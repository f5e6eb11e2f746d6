/* Point-to-point messages of any size. A rank may send to itself. Messages with the same sender, receiver and tag
 * arrive in the order in which they were sent. Two threads must not start such messages at the same moment.
 *
 * A message travels in parts, each of which is one MPI message. Every part but the last has exactly MESSAGE_PART_SIZE
 * bytes. The last has fewer, and may be empty. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "collectives/world.h"

#define ANY_RANK (-1)
#define MESSAGE_PART_SIZE (4 * MIB)
#define MESSAGE_INLINE_SIZE (4 * KIB)

/* Returns the largest valid tag. The smallest is 0. */
int message_max_tag(void);

/* A non-blocking send of one message to several ranks. The data must stay unchanged until the send has completed. */
struct pending_send;

/* Returns NULL, and sends nothing, if there is no memory. */
struct pending_send *message_start_send(struct communicator *communicator, const int *ranks, int count, int tag,
                                        const void *data, size_t size, struct error *err);

/* message_test returns whether the send has completed, and message_wait waits until it has. Both free a completed
 * send. */
bool message_test(struct pending_send *pending_send);
void message_wait(struct pending_send *pending_send);

/* These send a message to one rank or to several, and return once `data` may be reused. They allocate nothing. */
void message_send(struct communicator *communicator, int rank, int tag, const void *data, size_t size);
void message_send_to_each(struct communicator *communicator, const int *ranks, int count, int tag, const void *data,
                          size_t size);

/* A message that has been received. It points into itself, so it must not be copied. */
struct message {
    int sender;
    struct buffer bytes; /* must not be grown */
    _Alignas(max_align_t) uint8_t inline_bytes[MESSAGE_INLINE_SIZE];
};

/* Returns whether a message from `rank`, which may be ANY_RANK, is waiting to be received. */
bool message_has_arrived(struct communicator *communicator, int rank, int tag);

/* Waits for a message from `rank`, which may be ANY_RANK. Free it whether or not this succeeds.
 *
 * A message of up to MESSAGE_INLINE_SIZE bytes needs no allocation, and so cannot fail. If there is no memory for a
 * longer one, it is received all the same, so that its sender can go on, but only its first MESSAGE_INLINE_SIZE bytes
 * are kept. */
bool message_receive(struct communicator *communicator, int rank, int tag, struct message *out, struct error *err);
void message_free(struct message *message);

/* Receives a structure of the job's own, such as a report, and returns its sender. Ends the job unless it has `size`
 * bytes. */
int message_receive_struct(struct communicator *communicator, int rank, int tag, void *out, size_t size);
