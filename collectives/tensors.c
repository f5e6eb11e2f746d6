#include "collectives/tensors.h"

#include "base/progress.h"
#include "collectives/internal.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#define TRANSPORT_CHUNK_BYTES (32 * MIB) /* bytes that a sum exchanges at a time */
#define MAX_SMALL_SUM (4 * MIB) /* up to this many bytes of all ranks' terms, one exchange is faster than two */
#define MAX_MPI_TRANSFER GIB    /* bytes; MPI counts them in an int */
#define MIN_CHAIN_CHUNK_FLOATS (64 * KIB)
#define CHAIN_CHUNKS_PER_RANK 8 /* filling and draining a chain takes as long as two chunks for each rank */
#define TERM_ALIGNMENT 256      /* bytes */

/* These are estimates of the device memory that NCCL takes, which it does not report. Over NVLink it opens up to 32
 * channels to each other GPU of the host, each with its own buffers: its users report 3.3 GB on a host of eight H100s.
 * Peers on other hosts share buffers, which count towards the fixed amount. */
#define NCCL_FIXED_MEMORY (512 * MIB)
#define NCCL_PEER_MEMORY (480 * MIB)
#define GPUS_PER_HOST 8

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

/* This list holds all attachments of the process, so that tensors_are_healthy can check them from any thread. */
static LIST_HEAD(, attachment) attachments;
static pthread_mutex_t attachments_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t terms_size(int ranks)
{
    return TRANSPORT_CHUNK_BYTES + (size_t)ranks * TERM_ALIGNMENT;
}

static size_t attachment_memory(int ranks, int spacing, int peers)
{
    size_t local_peers = (size_t)MIN(peers, CEIL_DIV(GPUS_PER_HOST, spacing) - 1);
    return ranks > 1 ? terms_size(ranks) + NCCL_FIXED_MEMORY + local_peers * NCCL_PEER_MEMORY : 0;
}

size_t tensors_transport_memory(int ranks, int spacing)
{
    return attachment_memory(ranks, spacing, ranks - 1);
}

size_t tensors_chain_memory(int ranks, int spacing)
{
    return attachment_memory(ranks, spacing, MIN(ranks - 1, 2));
}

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

/* Does the communicator's `transfers` with all other ranks at once. */
static void exchange(const struct communicator *communicator)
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

/* Makes the ranks connect now, instead of in the middle of a pass or while a graph is being recorded. */
static void connect_ranks(const struct communicator *communicator, bool as_chain)
{
    struct attachment *attachment = communicator->attachment;
    const char *own = attachment->terms + (size_t)communicator->rank * TERM_ALIGNMENT;
    for (int rank = 0; rank < communicator->size; rank++) {
        size_t size = !as_chain || abs(rank - communicator->rank) == 1 ? TERM_ALIGNMENT : 0;
        communicator->transfers[rank] =
            (struct transfer){own, attachment->terms + (size_t)rank * TERM_ALIGNMENT, size, size};
    }
    exchange(communicator);
}

static void attachment_free(struct attachment *attachment)
{
    if (!attachment)
        return;
    attachment->device->release(attachment->device, attachment->terms);
    attachment->device->release(attachment->device, attachment->booleans);
    attachment->device->release_mapped(attachment->device, attachment->waiting);
    free(attachment);
}

static bool allocate_waiting_flag(struct attachment *attachment, struct error *err)
{
    static const char booleans[] = {0, 1};
    struct device *device = attachment->device;
    attachment->booleans = device->allocate(device, sizeof booleans, err);
    attachment->waiting = attachment->booleans ? device->allocate_mapped(device, 1, err) : NULL;
    if (attachment->waiting)
        device->upload(device, attachment->booleans, booleans, sizeof booleans);
    return attachment->waiting != NULL;
}

static void set_waiting(const struct attachment *attachment, bool waiting)
{
    if (attachment)
        attachment->device->copy(attachment->device, attachment->waiting, attachment->booleans + waiting, 1);
}

void tensors_attach_children(struct communicator *communicator, struct device *device,
                             const struct transport *transport)
{
    communicator->transport = transport;
    communicator->device = device;
}

/* If only some ranks could join the transport, those do not leave it, because leaving would wait for the others. The
 * job is about to end anyway. */
static bool attach(struct communicator *communicator, struct device *device, const struct transport *transport,
                   bool as_chain, struct error *err)
{
    int size = communicator->size;
    if (!transport || size == 1)
        return true;
    struct transport_id id;
    struct attachment *attachment = memory_new(1, sizeof *attachment, err);
    if (attachment)
        *attachment = (struct attachment){
            .transport = transport, .device = device, .terms = device->allocate(device, terms_size(size), err)};
    bool ok = attachment && attachment->terms && allocate_waiting_flag(attachment, err) &&
              (communicator->rank > 0 || transport->make_id(&id, err));
    if (collective_agree(communicator, ok, err) && ok) {
        collective_broadcast(communicator, &id, sizeof id);
        attachment->handle = transport->join(&id, communicator->rank, size, err);
        if (collective_agree(communicator, attachment->handle != NULL, err)) {
            pthread_mutex_lock(&attachments_lock);
            LIST_INSERT_HEAD(&attachments, attachment, entry);
            pthread_mutex_unlock(&attachments_lock);
            communicator->attachment = attachment;
            connect_ranks(communicator, as_chain);
            return true;
        }
    }
    attachment_free(attachment);
    return false;
}

bool tensors_attach(struct communicator *communicator, struct device *device, const struct transport *transport,
                    struct error *err)
{
    return attach(communicator, device, transport, false, err);
}

struct communicator *tensors_inherit(struct communicator *child, const struct communicator *parent)
{
    struct error err;
    if (child && !attach(child, parent->device, parent->transport, true, &err))
        world_abort("%s", err.message);
    return child;
}

void tensors_detach(struct communicator *communicator)
{
    struct attachment *attachment = communicator->attachment;
    tensors_attach_children(communicator, NULL, NULL);
    if (!attachment)
        return;
    tensors_barrier(communicator);
    pthread_mutex_lock(&attachments_lock);
    LIST_REMOVE(attachment, entry);
    pthread_mutex_unlock(&attachments_lock);
    attachment->transport->leave(attachment->handle);
    attachment_free(attachment);
    communicator->attachment = NULL;
}

bool tensors_are_healthy(struct error *err)
{
    bool ok = true;
    pthread_mutex_lock(&attachments_lock);
    for (struct attachment *each = LIST_FIRST(&attachments); ok && each; each = LIST_NEXT(each, entry))
        ok = each->transport->is_healthy(each->handle, err);
    pthread_mutex_unlock(&attachments_lock);
    return ok;
}

bool tensors_device_is_waiting(void)
{
    bool waiting = false;
    pthread_mutex_lock(&attachments_lock);
    for (struct attachment *each = LIST_FIRST(&attachments); !waiting && each; each = LIST_NEXT(each, entry))
        waiting = *(volatile char *)each->waiting == 1;
    pthread_mutex_unlock(&attachments_lock);
    return waiting;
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
    exchange(communicator);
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
    exchange(communicator);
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
    exchange(communicator);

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
        exchange(communicator);
        add_partial_sum(communicator, from_below, partial);
    }
}

void tensors_gather(struct communicator *communicator, void *data, size_t size)
{
    size_t own = (size_t)communicator->rank;
    for (size_t rank = 0; rank < (size_t)communicator->size; rank++)
        communicator->transfers[rank] = (struct transfer){(char *)data + own * size, (char *)data + rank * size,
                                                          rank == 0 ? size : 0, own == 0 ? size : 0};
    exchange(communicator);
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
