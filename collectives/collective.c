#include "collectives/collective.h"

#include "collectives/internal.h"
#include "collectives/message.h"

void collective_broadcast_from(struct communicator *communicator, int root, void *data, size_t size)
{
    for (size_t done = 0; communicator->size > 1 && done < size; done += MESSAGE_PART_SIZE) {
        MPI_Request request;
        MPI_Ibcast((char *)data + done, (int)MIN(size - done, MESSAGE_PART_SIZE), MPI_BYTE, root, communicator->mpi,
                   &request);
        mpi_wait(&request);
    }
}

void collective_broadcast(struct communicator *communicator, void *data, size_t size)
{
    collective_broadcast_from(communicator, 0, data, size);
}

void collective_scatter(struct communicator *communicator, const void *all, size_t size, void *mine)
{
    MPI_Request request;
    MPI_Iscatter(all, mpi_count(size), MPI_BYTE, mine, mpi_count(size), MPI_BYTE, 0, communicator->mpi, &request);
    mpi_wait(&request);
}

void collective_all_gather(struct communicator *communicator, const void *mine, size_t size, void *all)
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

int collective_maximum(struct communicator *communicator, int value)
{
    return -collective_minimum(communicator, -value);
}

void collective_bitwise_or(struct communicator *communicator, const void *mine, void *all, size_t size)
{
    MPI_Request request;
    MPI_Iallreduce(mine, all, mpi_count(size), MPI_BYTE, MPI_BOR, communicator->mpi, &request);
    mpi_wait(&request);
}

bool collective_agree(struct communicator *communicator, bool ok, struct error *err)
{
    int first_failed = collective_minimum(communicator, ok ? communicator->size : communicator->rank);
    if (first_failed < communicator->size)
        collective_broadcast_from(communicator, first_failed, err, sizeof *err);
    return first_failed == communicator->size;
}
