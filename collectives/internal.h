/* The definitions that are private to collectives/. */
#pragma once

#include "base/memory.h"
#include "collectives/transport.h"
#include "collectives/world.h"

#include <mpi.h>
#include <sys/queue.h>

#define HOST_CHUNK_FLOATS (MIB / 2)      /* floats that a sum of tensors sends over MPI at a time */
#define TRANSPORT_CHUNK_BYTES (32 * MIB) /* bytes that a sum exchanges at a time */
#define TERM_ALIGNMENT 256               /* bytes */

/* A communicator's connection to its transport. */
struct attachment {
    LIST_ENTRY(attachment) entry;
    const struct transport *transport;
    struct device *device;
    void *handle; /* from transport->join */
    char *terms;  /* device memory for the other ranks' terms of the elements that this rank sums */

    /* The device copies one of the bytes {0, 1} in `booleans` to `waiting`, which is mapped memory. */
    char *booleans, *waiting;
};

struct communicator {
    MPI_Comm mpi;
    int rank, size;
    float *terms; /* [size][CEIL_DIV(HOST_CHUNK_FLOATS, size)]: all ranks' terms for this rank's part of a sum */
    int *counts, *offsets;         /* [2][size] each: scratch memory for the arguments of MPI_Ialltoallv */
    struct transfer *transfers;    /* [size]: the arguments of the next exchange of tensors */
    MPI_Request *requests;         /* [2][size]: scratch memory for an exchange over MPI */
    struct attachment *attachment; /* the connection to a transport, or NULL if tensors go over MPI */

    /* The transport and device to which this communicator's children are attached, or NULL. */
    const struct transport *transport;
    struct device *device;
};

/* Attaches `child`, which may be NULL, to its parent's transport as a chain, and returns it. It is collective over the
 * child. */
struct communicator *tensors_inherit(struct communicator *child, const struct communicator *parent);

/* Does the communicator's `transfers` with all other ranks at once. */
void tensors_exchange(const struct communicator *communicator);

/* Waits like MPI_Wait, but sleeps during a long wait instead of spinning. */
void mpi_wait(MPI_Request *request);

/* Converts a size to MPI's int, and ends the job if it does not fit. It is only for sizes that no client can
 * choose, and that are far smaller. */
int mpi_count(size_t size);
