#include "collectives/message.h"

#include "base/clock.h"
#include "collectives/internal.h"

#include <stdlib.h>

struct pending_send {
    int count;
    MPI_Request requests[];
};

int message_max_tag(void)
{
    int *max_tag = NULL, found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &max_tag, &found);
    return found ? *max_tag : 32767; /* the minimum that the MPI standard guarantees */
}

struct pending_send *message_start_send(struct communicator *communicator, const int *ranks, int count, int tag,
                                        const void *data, size_t size)
{
    struct error err;
    struct pending_send *pending_send = memory_new(1, sizeof *pending_send + (size_t)count * sizeof(MPI_Request), &err);
    if (!pending_send)
        world_abort("cannot send a message: %s", err.message);
    pending_send->count = count;
    for (int i = 0; i < count; i++)
        MPI_Isend(data, mpi_count(size), MPI_BYTE, ranks[i], tag, communicator->mpi, &pending_send->requests[i]);
    return pending_send;
}

bool message_test(struct pending_send *pending_send)
{
    int done = 0;
    MPI_Testall(pending_send->count, pending_send->requests, &done, MPI_STATUSES_IGNORE);
    if (done)
        free(pending_send);
    return done;
}

void message_wait(struct pending_send *pending_send)
{
    for (double start = clock_now(); !message_test(pending_send);)
        clock_back_off(start);
}

void message_send(struct communicator *communicator, int rank, int tag, const void *data, size_t size)
{
    message_wait(message_start_send(communicator, &rank, 1, tag, data, size));
}

int message_poll(struct communicator *communicator, int rank, int tag, struct buffer *out)
{
    MPI_Message message;
    MPI_Status status;
    int found = 0, size = 0;
    /* Open MPI polls the network only after a probe finds nothing, so only a second probe sees new arrivals. */
    for (int attempt = 0; attempt < 2 && !found; attempt++)
        MPI_Improbe(rank == ANY_RANK ? MPI_ANY_SOURCE : rank, tag, communicator->mpi, &found, &message, &status);
    if (!found)
        return -1;

    MPI_Get_count(&status, MPI_BYTE, &size);
    struct error err;
    out->size = 0;
    if (!buffer_extend(out, (size_t)size, &err))
        world_abort("cannot receive a message: %s", err.message);
    MPI_Request request;
    MPI_Imrecv(out->data, size, MPI_BYTE, &message, &request);
    mpi_wait(&request);
    return status.MPI_SOURCE;
}

int message_receive(struct communicator *communicator, int rank, int tag, struct buffer *out)
{
    for (double start = clock_now();; clock_back_off(start)) {
        int sender = message_poll(communicator, rank, tag, out);
        if (sender >= 0)
            return sender;
    }
}
