/* A transport moves tensors between devices that have their own memory, as NCCL does between GPUs. It is loaded with
 * its device's module.
 *
 * Transfers are queued in order with the device's operations, and the host does not wait for them. */
#pragma once

#include "kernels/device.h"

/* One rank makes an id, and all ranks of a communicator pass it to `join`, as with ncclUniqueId. */
struct transport_id {
    char bytes[128];
};

/* What to send to one peer and what to receive from it, both in device memory. */
struct transfer {
    const void *send;
    void *receive;
    size_t send_size, receive_size; /* bytes; either may be 0 */
};

/* `join` is collective. It returns this rank's handle for the communicator, or NULL with an error. */
struct transport {
    bool (*make_id)(struct transport_id *id, struct error *err);
    void *(*join)(const struct transport_id *id, int rank, int size, struct error *err);
    void (*leave)(void *handle); /* collective; no transfer or graph may still use the handle */

    /* `exchange` does transfers[peer] with each of the `size` ranks, except with `rank`, which is the caller's own. The
     * first transfer between two ranks connects them, which waits and allocates. `broadcast` is from rank 0. */
    bool (*exchange)(void *handle, struct device *device, const struct transfer *transfers, int size, int rank,
                     struct error *err);
    bool (*broadcast)(void *handle, struct device *device, void *data, size_t size, struct error *err);

    /* Fails if an asynchronous transfer has failed. Any thread may call it. */
    bool (*is_healthy)(void *handle, struct error *err);
};

__attribute__((visibility("default"))) extern const struct transport nccl_transport;
