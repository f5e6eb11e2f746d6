#include "collectives/collective.h"

#include "collectives/internal.h"

#include <string.h>

static void broadcast_from(struct communicator *communicator, int root, void *data, size_t size)
{
    if (communicator->size == 1)
        return;
    MPI_Request request;
    MPI_Ibcast(data, mpi_count(size), MPI_BYTE, root, communicator->mpi, &request);
    mpi_wait(&request);
}

void collective_broadcast(struct communicator *communicator, void *data, size_t size)
{
    broadcast_from(communicator, 0, data, size);
}

void collective_scatter(struct communicator *communicator, const void *all, size_t size, void *mine)
{
    MPI_Request request;
    MPI_Iscatter(all, mpi_count(size), MPI_BYTE, mine, mpi_count(size), MPI_BYTE, 0, communicator->mpi, &request);
    mpi_wait(&request);
}

void collective_gather(struct communicator *communicator, const void *mine, size_t size, void *all)
{
    MPI_Request request;
    MPI_Iallgather(mine, mpi_count(size), MPI_BYTE, all, mpi_count(size), MPI_BYTE, communicator->mpi, &request);
    mpi_wait(&request);
}

int collective_minimum(struct communicator *communicator, int value)
{
    if (communicator->size == 1)
        return value;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MIN, communicator->mpi, &request);
    mpi_wait(&request);
    return value;
}

void collective_union(struct communicator *communicator, const void *mine, void *all, size_t size)
{
    MPI_Request request;
    MPI_Iallreduce(mine, all, mpi_count(size), MPI_BYTE, MPI_BOR, communicator->mpi, &request);
    mpi_wait(&request);
}

bool collective_agree(struct communicator *communicator, bool ok, struct error *err)
{
    int first_failed = collective_minimum(communicator, ok ? communicator->size : communicator->rank);
    if (first_failed < communicator->size)
        broadcast_from(communicator, first_failed, err, sizeof *err);
    return first_failed == communicator->size;
}

static void add_terms(float *restrict sum, const float *restrict terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += terms[i];
}

/* Each rank collects all the terms of one part, adds them up, and hands the sums round. */
static void sum_chunk(struct communicator *communicator, float *data, int count)
{
    int size = communicator->size, part = CEIL_DIV(count, size);
    int *counts = communicator->counts, *offsets = communicator->offsets;
    int *term_counts = counts + size, *term_offsets = offsets + size;
    for (int rank = 0; rank < size; rank++) {
        offsets[rank] = MIN(rank * part, count);
        counts[rank] = MIN(part, count - offsets[rank]);
    }
    for (int rank = 0; rank < size; rank++) {
        term_offsets[rank] = rank * part;
        term_counts[rank] = counts[communicator->rank];
    }
    MPI_Request request;
    MPI_Ialltoallv(data, counts, offsets, MPI_FLOAT, communicator->parts, term_counts, term_offsets, MPI_FLOAT,
                   communicator->mpi, &request);
    mpi_wait(&request);

    float *mine = data + offsets[communicator->rank];
    memcpy(mine, communicator->parts, (size_t)term_counts[0] * sizeof *mine);
    for (int rank = 1; rank < size; rank++)
        add_terms(mine, communicator->parts + term_offsets[rank], (size_t)term_counts[rank]);

    MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, data, counts, offsets, MPI_FLOAT, communicator->mpi, &request);
    mpi_wait(&request);
}

void collective_sum(struct communicator *communicator, float *data, size_t count)
{
    for (size_t done = 0; communicator->size > 1 && done < count; done += SUM_CHUNK)
        sum_chunk(communicator, data + done, (int)MIN(count - done, SUM_CHUNK));
}
