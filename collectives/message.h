/* Messages between two ranks, which may be the same one. Those with one tag arrive in the order they were posted. */
#pragma once

#include "base/buffer.h"
#include "collectives/world.h"

#define ANY_RANK (-1)

/* Tags run from 0 up to this. */
int message_largest_tag(void);

/* The same bytes on their way to some ranks. They must stay unchanged until the posting has ended. */
struct pending_send;

struct pending_send *message_start_send(struct communicator *communicator, const int *ranks, int count, int tag,
                                        const void *data, size_t size);

/* Whether the posting has ended, which frees it. */
bool message_test(struct pending_send *pending_send);
void message_wait(struct pending_send *pending_send);

void message_send(struct communicator *communicator, int rank, int tag, const void *data, size_t size);

/* Both replace the content of `out`, and return the sender. Poll returns -1 if nothing has come. */
int message_poll(struct communicator *communicator, int rank, int tag, struct buffer *out);
int message_receive(struct communicator *communicator, int rank, int tag, struct buffer *out);
