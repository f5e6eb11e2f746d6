/* The MPI job and its communicators.
 *
 * Any rank's death ends an MPI job, and so does any failure of MPI itself: nothing in this folder returns such an
 * error. Recovery is the journal's task. Every wait spins briefly and then sleeps. Any thread may call these functions,
 * but the collective calls of one communicator must come from one thread at a time. */
#pragma once

#include "base/error.h"

struct communicator;

/* Joins the job, or makes one of a single rank when no launcher started this process. */
struct communicator *world_join(struct error *err);
void world_leave(struct communicator *world);

/* Ends this process at once with a message, and with it the job. It does not wait for ranks that may be gone. */
_Noreturn void world_abort(const char *format, ...) PRINTF_LIKE(1, 2);

int communicator_rank(const struct communicator *communicator);
int communicator_size(const struct communicator *communicator);

/* Collective. Ranks of one color form a communicator, in the order of their keys. A negative color gives NULL. */
struct communicator *communicator_split(struct communicator *parent, int color, int key);
struct communicator *communicator_split_by_host(struct communicator *parent);

/* Collective over the listed ranks alone, which take the list's order. */
struct communicator *communicator_subset(struct communicator *parent, const int *ranks, int count);
void communicator_destroy(struct communicator *communicator);
