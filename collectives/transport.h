/* How tensors travel between devices whose memory is not the host's. A fabric comes with its device's module.
 *
 * Transfers take their place among the device's operations, and the host does not wait for them. */
#pragma once

#include "kernels/device.h"

struct transport_id {
    char bytes[128];
};

/* With one other rank. */
struct transfer {
    const void *send;
    void *receive;
    size_t send_size, receive_size; /* bytes */
};

/* A link is one rank's end of a communicator. */
struct transport {
    bool (*make_id)(struct transport_id *id, struct error *err);
    void *(*join)(const struct transport_id *id, int rank, int size, struct error *err);
    void (*leave)(void *handle); /* collective, once no transfer or graph uses it */

    /* There is a transfer for each rank, and one's own is ignored. The first transfer between two ranks connects them,
     * which waits and allocates. */
    bool (*exchange)(void *handle, struct device *device, const struct transfer *transfers, int size, int rank,
                     struct error *err);
    bool (*broadcast)(void *handle, struct device *device, void *data, size_t size, struct error *err);

    /* Whether no transfer has failed on the way. Any thread may ask. */
    bool (*is_healthy)(void *handle, struct error *err);
};

__attribute__((visibility("default"))) extern const struct transport nccl_transport;
