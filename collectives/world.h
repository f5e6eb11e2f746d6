/* The MPI job and its communicators.
 *
 * The death of any rank ends an MPI job, and so does any failure of MPI itself, so no function in this folder returns
 * such an error. The next job recovers from the journal. Every wait spins briefly and then sleeps. Any thread may call
 * these functions, but the collective calls on one communicator must come from one thread at a time. */
#pragma once

#include "base/error.h"

struct communicator;

/* Initializes MPI, and returns a communicator of all ranks or NULL with an error. A process that no MPI launcher
 * started becomes a job of one rank. It changes the environment, so it must be called before any thread is started. */
struct communicator *world_join(struct error *err);
void world_leave(struct communicator *world);

/* Logs an error and exits at once, which ends the job. It does not wait for other ranks, since they may be gone. */
_Noreturn void world_abort(const char *format, ...) PRINTF_LIKE(1, 2);

int communicator_rank(const struct communicator *communicator);
int communicator_size(const struct communicator *communicator);

/* Splits a communicator, like MPI_Comm_split: ranks of one color form a new one, ordered by key. A negative color gives
 * NULL. Both functions are collective over the parent. */
struct communicator *communicator_split(struct communicator *parent, int color, int key);
struct communicator *communicator_split_by_host(struct communicator *parent);

/* Returns a communicator of the listed ranks, in the list's order. It is collective over those ranks only. */
struct communicator *communicator_subset(struct communicator *parent, const int *ranks, int count);
void communicator_destroy(struct communicator *communicator);
