#include "collectives/tensors.h"

#include "base/progress.h"
#include "collectives/internal.h"

#define MAX_SMALL_SUM (4 * MIB) /* up to this many bytes of all ranks' terms, one exchange is faster than two */
#define MAX_MPI_TRANSFER GIB    /* bytes; MPI counts them in an int */
#define MIN_CHAIN_CHUNK_FLOATS (64 * KIB)
#define CHAIN_CHUNKS_PER_RANK 8 /* filling and draining a chain takes as long as two chunks for each rank */

/* Makes one round of the communicator's transfers: their bytes from `done` on. Returns false if there were none. */
static bool exchange_over_mpi(const struct communicator *communicator, size_t done)
{
    int count = 0;
    for (int peer = 0; peer < communicator->size; peer++) {
        const struct transfer *transfer = &communicator->transfers[peer];
        if (peer != communicator->rank && transfer->receive_size > done)
            MPI_Irecv((char *)transfer->receive + done, (int)MIN(transfer->receive_size - done, MAX_MPI_TRANSFER),
                      MPI_BYTE, peer, 0, communicator->mpi, &communicator->requests[count++]);
        if (peer != communicator->rank && transfer->send_size > done)
            MPI_Isend((const char *)transfer->send + done, (int)MIN(transfer->send_size - done, MAX_MPI_TRANSFER),
                      MPI_BYTE, peer, 0, communicator->mpi, &communicator->requests[count++]);
    }
    for (int i = 0; i < count; i++)
        mpi_wait(&communicator->requests[i]);
    return count > 0;
}

void tensors_exchange(const struct communicator *communicator)
{
    const struct attachment *attachment = communicator->attachment;
    struct error err;
    if (!attachment) {
        for (size_t done = 0; exchange_over_mpi(communicator, done);)
            done += MAX_MPI_TRANSFER;
        return;
    }
    progress_begin_blocking_collective();
    if (!attachment->transport->exchange(attachment->handle, attachment->device, communicator->transfers,
                                         communicator->size, communicator->rank, &err))
        world_abort("%s", err.message);
}

static void set_waiting(const struct attachment *attachment, bool waiting)
{
    if (attachment)
        attachment->device->copy(attachment->device, attachment->waiting, attachment->booleans + waiting, 1);
}

void tensors_barrier(struct communicator *communicator)
{
    if (communicator->attachment)
        communicator->attachment->device->wait(communicator->attachment->device);
    (void)collective_minimum(communicator, 0);
}

static void add_terms(float *restrict sum, const float *restrict terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += terms[i];
}

/* Each rank receives all ranks' terms for one part of the array and adds them in rank order, and then an all-gather
 * distributes the sums. */
static void sum_over_mpi(struct communicator *communicator, float *data, int count)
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
    MPI_Ialltoallv(data, counts, offsets, MPI_FLOAT, communicator->terms, term_counts, term_offsets, MPI_FLOAT,
                   communicator->mpi, &request);
    mpi_wait(&request);

    float *mine = data + offsets[communicator->rank];
    memcpy(mine, communicator->terms, (size_t)term_counts[0] * sizeof *mine);
    for (int rank = 1; rank < size; rank++)
        add_terms(mine, communicator->terms + term_offsets[rank], (size_t)term_counts[rank]);

    MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, data, counts, offsets, MPI_FLOAT, communicator->mpi, &request);
    mpi_wait(&request);
}

size_t tensors_part_stride(size_t size, int ranks)
{
    return CEIL_DIV(size, (size_t)ranks * TERM_ALIGNMENT) * TERM_ALIGNMENT;
}

struct byte_range tensors_part(void *data, size_t size, int rank, int ranks)
{
    size_t stride = tensors_part_stride(size, ranks), first = MIN((size_t)rank * stride, size);
    return (struct byte_range){first > 0 ? (char *)data + first : data, MIN(stride, size - first)};
}

void tensors_all_gather(struct communicator *communicator, void *data, size_t size)
{
    struct byte_range mine = tensors_part(data, size, communicator->rank, communicator->size);
    for (int rank = 0; rank < communicator->size; rank++) {
        struct byte_range theirs = tensors_part(data, size, rank, communicator->size);
        communicator->transfers[rank] = (struct transfer){mine.start, theirs.start, mine.size, theirs.size};
    }
    tensors_exchange(communicator);
}

void tensors_send_receive(struct communicator *communicator, int receiver, struct byte_range sent, int sender,
                          struct byte_range received)
{
    if (sent.size == 0 && received.size == 0)
        return;
    for (int rank = 0; rank < communicator->size; rank++)
        communicator->transfers[rank] = (struct transfer){sent.start, received.start, rank == receiver ? sent.size : 0,
                                                          rank == sender ? received.size : 0};
    set_waiting(communicator->attachment, true);
    tensors_exchange(communicator);
    set_waiting(communicator->attachment, false);
}

/* A small tensor is sent whole to every rank, and each computes the whole sum. Of a large tensor, each rank sums one
 * part (a reduce-scatter) and sends the result to the others (an all-gather). Both ways add an element's terms in the
 * same order. */
static void sum_over_transport(struct communicator *communicator, struct byte_range whole, enum dtype dtype)
{
    struct attachment *attachment = communicator->attachment;
    int size = communicator->size;
    bool small = whole.size * (size_t)size <= MAX_SMALL_SUM;
    size_t stride = tensors_part_stride(whole.size, small ? 1 : size);
    struct byte_range mine = small ? whole : tensors_part(whole.start, whole.size, communicator->rank, size);
    for (int rank = 0; rank < size; rank++) {
        struct byte_range theirs = small ? whole : tensors_part(whole.start, whole.size, rank, size);
        communicator->transfers[rank] =
            (struct transfer){theirs.start, attachment->terms + (size_t)rank * stride, theirs.size, mine.size};
    }
    tensors_exchange(communicator);

    struct terms terms = {.dtype = dtype,
                          .length = mine.size / dtype_size(dtype),
                          .first = attachment->terms,
                          .stride = stride / dtype_size(dtype),
                          .count = size,
                          .own = communicator->rank,
                          .sum = mine.start};
    if (terms.length > 0)
        attachment->device->rows.add_terms(attachment->device, &terms);
    if (!small)
        tensors_all_gather(communicator, whole.start, whole.size);
}

/* Returns how many bytes of a sum the communicator's scratch memory can take at a time. */
static size_t chunk_capacity(const struct communicator *communicator)
{
    return communicator->attachment ? TRANSPORT_CHUNK_BYTES : HOST_CHUNK_FLOATS * sizeof(float);
}

void tensors_sum(struct communicator *communicator, void *data, enum dtype dtype, size_t count)
{
    if (communicator->size == 1)
        return;
    if (!communicator->attachment && dtype != DTYPE_F32)
        world_abort("only fp32 tensors can be summed over MPI");
    size_t size = count * dtype_size(dtype), step = chunk_capacity(communicator);
    for (size_t done = 0; done < size; done += step) {
        struct byte_range chunk = {(char *)data + done, MIN(size - done, step)};
        if (communicator->attachment)
            sum_over_transport(communicator, chunk, dtype);
        else
            sum_over_mpi(communicator, (float *)chunk.start, (int)(chunk.size / sizeof(float)));
    }
}

/* Returns one of the chunks of `chunk_size` bytes into which an array is cut. It is empty if there is no such chunk. */
static struct byte_range chunk_of(struct byte_range whole, size_t chunk_size, int64_t index)
{
    size_t first = index < 0 ? whole.size : MIN((size_t)index * chunk_size, whole.size);
    return (struct byte_range){whole.start + first, MIN(chunk_size, whole.size - first)};
}

/* Adds a partial sum of the earlier ranks to this rank's terms. */
static void add_partial_sum(const struct communicator *communicator, struct byte_range own, const void *partial)
{
    struct terms terms = {DTYPE_F32, own.size / sizeof(float), partial, .count = 2, .own = 1, .sum = own.start};
    if (terms.length > 0 && communicator->attachment)
        communicator->attachment->device->rows.add_terms(communicator->attachment->device, &terms);
    else
        add_terms(terms.sum, partial, terms.length);
}

/* A chunk's partial sum goes up the chain, one rank further at each tick, and each rank adds its terms to it. From the
 * last rank, the finished sum comes down again. The chunks follow each other one tick apart, so all links are busy in
 * both directions at once. */
void tensors_chain_sum(struct communicator *communicator, float *data, size_t count)
{
    int rank = communicator->rank, last = communicator->size - 1;
    if (last == 0 || count == 0)
        return;
    const struct attachment *attachment = communicator->attachment;
    void *partial = attachment ? (void *)attachment->terms : communicator->terms;
    size_t wanted =
        ROUND_UP(CEIL_DIV(count, CHAIN_CHUNKS_PER_RANK * (size_t)communicator->size), MIN_CHAIN_CHUNK_FLOATS);
    size_t chunk_size = MIN(wanted * sizeof *data, chunk_capacity(communicator));
    struct byte_range whole = {(char *)data, count * sizeof *data};
    int64_t down_delay = 2 * (int64_t)last - rank; /* the tick at which this rank sends the first chunk down */
    int64_t ticks = (int64_t)CEIL_DIV(whole.size, chunk_size) + 2 * (int64_t)last;
    memset(communicator->transfers, 0, (size_t)communicator->size * sizeof *communicator->transfers);
    for (int64_t tick = 0; tick < ticks; tick++) {
        struct byte_range from_below = chunk_of(whole, chunk_size, rank > 0 ? tick - rank + 1 : -1);
        struct byte_range up = chunk_of(whole, chunk_size, tick - rank);
        struct byte_range from_above = chunk_of(whole, chunk_size, tick - down_delay + 1);
        struct byte_range down = chunk_of(whole, chunk_size, tick - down_delay);
        if (rank > 0)
            communicator->transfers[rank - 1] = (struct transfer){down.start, partial, down.size, from_below.size};
        if (rank < last)
            communicator->transfers[rank + 1] = (struct transfer){up.start, from_above.start, up.size, from_above.size};
        tensors_exchange(communicator);
        add_partial_sum(communicator, from_below, partial);
    }
}

void tensors_gather(struct communicator *communicator, void *data, size_t size)
{
    size_t own = (size_t)communicator->rank;
    for (size_t rank = 0; rank < (size_t)communicator->size; rank++)
        communicator->transfers[rank] = (struct transfer){(char *)data + own * size, (char *)data + rank * size,
                                                          rank == 0 ? size : 0, own == 0 ? size : 0};
    tensors_exchange(communicator);
}

void tensors_broadcast(struct communicator *communicator, float *data, size_t count)
{
    const struct attachment *attachment = communicator->attachment;
    struct error err;
    if (!attachment) {
        collective_broadcast(communicator, data, count * sizeof *data);
        return;
    }
    progress_begin_blocking_collective();
    if (!attachment->transport->broadcast(attachment->handle, attachment->device, data, count * sizeof *data, &err))
        world_abort("%s", err.message);
}
