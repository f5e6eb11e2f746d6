/* What the files of this folder share. */
#pragma once

#include "base/memory.h"
#include "collectives/world.h"

#include <mpi.h>

#define SUM_CHUNK (MIB / 2) /* floats that a sum exchanges at a time */

struct communicator {
    MPI_Comm mpi;
    int rank, size;
    float *terms;          /* [size][SUM_CHUNK / size, rounded up]: every rank's terms for this rank's part of a sum */
    int *counts, *offsets; /* [2][size] each */
    struct attachment *attachment; /* to a fabric, or NULL */

    /* What the communicators that are made from this one are attached to, or NULL. */
    const struct transport *transport;
    struct device *device;
};

/* Gives the child, which it returns, its parent's fabric. Collective over the child. */
struct communicator *tensors_inherit(struct communicator *child, const struct communicator *parent);

void mpi_wait(MPI_Request *request);

/* MPI counts in int. Callers bound their messages well below that. */
int mpi_count(size_t size);
