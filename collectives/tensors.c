#include "collectives/tensors.h"

#include "collectives/internal.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#define FABRIC_CHUNK (4 * MIB) /* floats that a sum exchanges at a time */

struct attachment {
    LIST_ENTRY(attachment) link;
    const struct fabric *fabric;
    struct device *device;
    void *end;
    float *parts; /* as the communicator's, on the device */
    struct transfer transfers[];
};

static LIST_HEAD(, attachment) attachments;
static pthread_mutex_t attachments_lock = PTHREAD_MUTEX_INITIALIZER;

static void dispose(struct attachment *attachment)
{
    if (attachment && attachment->end)
        attachment->fabric->leave(attachment->end);
    if (attachment)
        attachment->device->release(attachment->device, attachment->parts);
    free(attachment);
}

bool tensors_attach(struct communicator *communicator, struct device *device, const struct fabric *fabric,
                    struct error *err)
{
    size_t size = (size_t)communicator->size;
    if (!fabric || size == 1)
        return true;
    struct fabric_id id;
    struct attachment *attachment = memory_new(1, sizeof *attachment + size * sizeof(struct transfer), err);
    if (attachment)
        *attachment =
            (struct attachment){.fabric = fabric,
                                .device = device,
                                .parts = device->allocate(device, (FABRIC_CHUNK + size) * sizeof(float), err)};
    bool ok = attachment && attachment->parts && (communicator->rank > 0 || fabric->make_id(&id, err));
    if (collective_agree(communicator, ok, err) && ok) {
        collective_broadcast(communicator, &id, sizeof id);
        attachment->end = fabric->join(&id, communicator->rank, communicator->size, err);
        if (collective_agree(communicator, attachment->end != NULL, err)) {
            pthread_mutex_lock(&attachments_lock);
            LIST_INSERT_HEAD(&attachments, attachment, link);
            pthread_mutex_unlock(&attachments_lock);
            communicator->attachment = attachment;
            return true;
        }
    }
    dispose(attachment);
    return false;
}

struct communicator *tensors_inherit(struct communicator *child, const struct communicator *parent)
{
    struct error err;
    if (child && parent->attachment &&
        !tensors_attach(child, parent->attachment->device, parent->attachment->fabric, &err))
        world_fail("%s", err.message);
    return child;
}

void tensors_detach(struct communicator *communicator)
{
    struct attachment *attachment = communicator->attachment;
    if (!attachment)
        return;
    attachment->device->wait(attachment->device);
    pthread_mutex_lock(&attachments_lock);
    LIST_REMOVE(attachment, link);
    pthread_mutex_unlock(&attachments_lock);
    dispose(attachment);
    communicator->attachment = NULL;
}

bool tensors_are_sound(struct error *err)
{
    bool ok = true;
    pthread_mutex_lock(&attachments_lock);
    for (struct attachment *each = LIST_FIRST(&attachments); ok && each; each = LIST_NEXT(each, link))
        ok = each->fabric->is_sound(each->end, err);
    pthread_mutex_unlock(&attachments_lock);
    return ok;
}

void tensors_settle(struct communicator *communicator)
{
    if (!communicator->attachment)
        return;
    communicator->attachment->device->wait(communicator->attachment->device);
    (void)collective_minimum(communicator, 0);
}

static void add_terms(float *restrict sum, const float *restrict terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += terms[i];
}

/* Each rank collects all the terms of one part, adds them up, and hands the sums round. */
static void sum_on_hosts(struct communicator *communicator, float *data, int count)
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

static void exchange(const struct communicator *communicator)
{
    const struct attachment *attachment = communicator->attachment;
    struct error err;
    if (!attachment->fabric->exchange(attachment->end, attachment->device, attachment->transfers, communicator->size,
                                      communicator->rank, &err))
        world_fail("%s", err.message);
}

/* The same. The room for the rank's own term holds the running sum. */
static void sum_on_devices(const struct communicator *communicator, float *data, size_t count)
{
    struct attachment *attachment = communicator->attachment;
    struct transfer *transfers = attachment->transfers;
    size_t size = (size_t)communicator->size, own = (size_t)communicator->rank, part = CEIL_DIV(count, size);
    size_t own_count = MIN(part, count - MIN(own * part, count));
    float *mine = data + MIN(own * part, count), *running = attachment->parts + own * part;
    for (size_t rank = 0; rank < size; rank++) {
        size_t first = MIN(rank * part, count);
        transfers[rank] = (struct transfer){data + first, rank == own ? mine : attachment->parts + rank * part,
                                            MIN(part, count - first), own_count};
    }
    exchange(communicator);
    for (size_t rank = 1; rank < size; rank++)
        attachment->device->add(attachment->device, rank == 1 ? transfers[0].to : running, transfers[rank].to,
                                own_count, rank + 1 < size ? running : mine);
    for (size_t rank = 0; rank < size; rank++)
        transfers[rank] = (struct transfer){mine, data + MIN(rank * part, count), own_count, transfers[rank].sent};
    exchange(communicator);
}

void tensors_sum(struct communicator *communicator, float *data, size_t count)
{
    size_t chunk = communicator->attachment ? FABRIC_CHUNK : SUM_CHUNK;
    for (size_t done = 0; communicator->size > 1 && done < count; done += chunk) {
        if (communicator->attachment)
            sum_on_devices(communicator, data + done, MIN(count - done, chunk));
        else
            sum_on_hosts(communicator, data + done, (int)MIN(count - done, chunk));
    }
}

void tensors_broadcast(struct communicator *communicator, float *data, size_t count)
{
    const struct attachment *attachment = communicator->attachment;
    struct error err;
    if (attachment &&
        !attachment->fabric->broadcast(attachment->end, attachment->device, data, count * sizeof *data, &err))
        world_fail("%s", err.message);
    for (size_t done = 0; !attachment && done < count; done += SUM_CHUNK)
        collective_broadcast(communicator, data + done, MIN(count - done, SUM_CHUNK) * sizeof *data);
}
