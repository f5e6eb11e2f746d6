#include "collectives/message.h"

#include "base/clock.h"
#include "base/progress.h"
#include "base/text.h"
#include "collectives/internal.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define RANKS_AT_ONCE 64 /* how many ranks a blocking send serves at a time */

struct pending_send {
    size_t count, completed;
    MPI_Request requests[];
};

int message_max_tag(void)
{
    int *max_tag = NULL, found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &max_tag, &found);
    return found ? *max_tag : 32767; /* the minimum that the MPI standard guarantees */
}

static size_t part_count(size_t size)
{
    return size / MESSAGE_PART_SIZE + 1;
}

/* Starts sending one part of a message to each of the ranks. */
static void start_part(struct communicator *communicator, const int *ranks, int count, int tag, const char *data,
                       size_t size, size_t part, MPI_Request *requests)
{
    size_t offset = part * MESSAGE_PART_SIZE;
    for (int i = 0; i < count; i++)
        MPI_Isend(data + offset, (int)MIN(size - offset, MESSAGE_PART_SIZE), MPI_BYTE, ranks[i], tag, communicator->mpi,
                  &requests[i]);
}

struct pending_send *message_start_send(struct communicator *communicator, const int *ranks, int count, int tag,
                                        const void *data, size_t size, struct error *err)
{
    size_t requests = part_count(size) * (size_t)count;
    struct pending_send *pending_send = memory_new(1, sizeof *pending_send + requests * sizeof(MPI_Request), err);
    if (!pending_send)
        return NULL;
    pending_send->count = requests;
    for (size_t part = 0; part < part_count(size); part++)
        start_part(communicator, ranks, count, tag, data, size, part, pending_send->requests + part * (size_t)count);
    return pending_send;
}

bool message_test(struct pending_send *pending_send)
{
    for (int done = 0; pending_send->completed < pending_send->count; pending_send->completed++) {
        MPI_Test(&pending_send->requests[pending_send->completed], &done, MPI_STATUS_IGNORE);
        if (!done)
            return false;
    }
    free(pending_send);
    return true;
}

/* Pauses in a wait that began at `start`. It is no stall: a worker waits here only for the head, or for a peer that is
 * watched itself. */
static void back_off(double start)
{
    progress_advance_if_watched();
    clock_back_off(start);
}

void message_wait(struct pending_send *pending_send)
{
    for (double start = clock_now(); !message_test(pending_send);)
        back_off(start);
}

static void wait_for_all(MPI_Request *requests, int count)
{
    int done = 0;
    for (double start = clock_now();; back_off(start)) {
        MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
        if (done)
            return;
    }
}

void message_send_to_each(struct communicator *communicator, const int *ranks, int count, int tag, const void *data,
                          size_t size)
{
    MPI_Request requests[RANKS_AT_ONCE];
    for (int first = 0; first < count; first += RANKS_AT_ONCE) {
        int some = MIN(count - first, RANKS_AT_ONCE);
        for (size_t part = 0; part < part_count(size); part++) {
            start_part(communicator, ranks + first, some, tag, data, size, part, requests);
            wait_for_all(requests, some);
        }
    }
}

void message_send(struct communicator *communicator, int rank, int tag, const void *data, size_t size)
{
    message_send_to_each(communicator, &rank, 1, tag, data, size);
}

/* Open MPI polls the network only after a probe finds nothing, so only a second probe sees new arrivals. */
#define PROBE_ATTEMPTS 2

bool message_has_arrived(struct communicator *communicator, int rank, int tag)
{
    int found = 0;
    for (int attempt = 0; attempt < PROBE_ATTEMPTS && !found; attempt++)
        MPI_Iprobe(rank == ANY_RANK ? MPI_ANY_SOURCE : rank, tag, communicator->mpi, &found, MPI_STATUS_IGNORE);
    return found;
}

/* A part that has arrived, and has yet to be received. */
struct part {
    MPI_Message handle;
    int sender;
    size_t size;
};

static struct part await_part(struct communicator *communicator, int rank, int tag)
{
    MPI_Message handle;
    MPI_Status status;
    int found = 0, size = 0;
    for (double start = clock_now();; back_off(start)) {
        for (int attempt = 0; attempt < PROBE_ATTEMPTS && !found; attempt++)
            MPI_Improbe(rank == ANY_RANK ? MPI_ANY_SOURCE : rank, tag, communicator->mpi, &found, &handle, &status);
        if (found)
            break;
    }
    MPI_Get_count(&status, MPI_BYTE, &size);
    if ((size_t)size > MESSAGE_PART_SIZE)
        world_abort("rank %d runs another build of tinkerd than rank %d", status.MPI_SOURCE, communicator->rank);
    return (struct part){handle, status.MPI_SOURCE, (size_t)size};
}

static void receive_part(struct part *part, void *data)
{
    MPI_Request request;
    MPI_Imrecv(data, (int)part->size, MPI_BYTE, &part->handle, &request);
    mpi_wait(&request);
}

/* Receives a part for which there is no memory. Keeps its first MESSAGE_INLINE_SIZE bytes, unless `start` is NULL. */
static void discard_part(struct part *part, uint8_t *start)
{
    static uint8_t scratch[MESSAGE_PART_SIZE]; /* takes no memory until it is first used */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    receive_part(part, scratch);
    if (start)
        memcpy(start, scratch, MESSAGE_INLINE_SIZE);
    pthread_mutex_unlock(&lock);
}

bool message_receive(struct communicator *communicator, int rank, int tag, struct message *out, struct error *err)
{
    struct part part = await_part(communicator, rank, tag);
    out->sender = part.sender;
    out->bytes = (struct buffer){out->inline_bytes, MIN(part.size, MESSAGE_INLINE_SIZE), MESSAGE_INLINE_SIZE};
    if (part.size <= MESSAGE_INLINE_SIZE) {
        receive_part(&part, out->inline_bytes);
        return true;
    }
    struct buffer whole = {0};
    size_t size = 0;
    bool ok = true;
    for (;; part = await_part(communicator, out->sender, tag)) {
        void *data = ok ? buffer_extend(&whole, part.size, err) : NULL;
        ok = data != NULL;
        if (ok)
            receive_part(&part, data);
        else
            discard_part(&part, size == 0 ? out->inline_bytes : NULL);
        size += part.size;
        if (part.size < MESSAGE_PART_SIZE)
            break;
    }
    if (ok) {
        out->bytes = whole;
        return true;
    }
    if (whole.data)
        memcpy(out->inline_bytes, whole.data, MESSAGE_INLINE_SIZE);
    buffer_free(&whole);
    return fail(err, ERROR_SERVER, "out of memory: rank %d cannot receive a message of %s from rank %d",
                communicator->rank, text_size((double)size).text, out->sender);
}

void message_free(struct message *message)
{
    if (message->bytes.data != message->inline_bytes)
        buffer_free(&message->bytes);
}

int message_receive_struct(struct communicator *communicator, int rank, int tag, void *out, size_t size)
{
    struct message message;
    struct error err;
    if (!message_receive(communicator, rank, tag, &message, &err))
        world_abort("%s", err.message);
    if (message.bytes.size != size)
        world_abort("rank %d runs another build of tinkerd than the head", MAX(message.sender, communicator->rank));
    memcpy(out, message.bytes.data, size);
    message_free(&message);
    return message.sender;
}
