/* Point-to-point messages. A rank may send to itself. Messages with the same sender, receiver and tag arrive in the
 * order in which they were sent. */
#pragma once

#include "base/buffer.h"
#include "collectives/world.h"

#define ANY_RANK (-1)

/* Returns the largest valid tag. The smallest is 0. */
int message_max_tag(void);

/* A non-blocking send of one message to several ranks. The data must stay unchanged until the send has completed. */
struct pending_send;

struct pending_send *message_start_send(struct communicator *communicator, const int *ranks, int count, int tag,
                                        const void *data, size_t size);

/* message_test returns whether the send has completed, and message_wait waits until it has. Both free a completed
 * send. */
bool message_test(struct pending_send *pending_send);
void message_wait(struct pending_send *pending_send);

/* Sends a message to one rank, and returns once `data` may be reused. */
void message_send(struct communicator *communicator, int rank, int tag, const void *data, size_t size);

/* Both receive one message from `rank`, which may be ANY_RANK, replace the content of `out` with it, and return its
 * sender. If no message has arrived, message_poll returns -1 and message_receive waits. */
int message_poll(struct communicator *communicator, int rank, int tag, struct buffer *out);
int message_receive(struct communicator *communicator, int rank, int tag, struct buffer *out);
