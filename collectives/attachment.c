/* Attaches communicators to a transport and detaches them, and estimates the device memory that this takes. */
#include "collectives/internal.h"
#include "collectives/tensors.h"

#include <pthread.h>
#include <stdlib.h>

/* These are estimates of the device memory that NCCL takes, which it does not report. Over NVLink it opens up to 32
 * channels to each other GPU of the host, each with its own buffers: its users report 3.3 GB on a host of eight H100s.
 * Peers on other hosts share buffers, which count towards the fixed amount. */
#define NCCL_FIXED_MEMORY (512 * MIB)
#define NCCL_PEER_MEMORY (480 * MIB)
#define GPUS_PER_HOST 8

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
    tensors_exchange(communicator);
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
