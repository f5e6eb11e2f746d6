/* The transport (collectives/transport.h) for NVIDIA GPUs, on NCCL. This file is built into the CUDA module. */
#include "collectives/transport.h"
#include "kernels/cuda/cuda.h"

#include <nccl.h>

_Static_assert(sizeof(ncclUniqueId) == sizeof(struct transport_id), "an id must hold NCCL's");

static bool succeeds(ncclResult_t result, struct error *err)
{
    return result == ncclSuccess ||
           fail(err, ERROR_SERVER, "NCCL has failed: %s (NCCL_DEBUG=WARN tells more)", ncclGetErrorString(result));
}

static bool make_id(struct transport_id *id, struct error *err)
{
    return succeeds(ncclGetUniqueId((ncclUniqueId *)id), err);
}

static void *join(const struct transport_id *id, int rank, int size, struct error *err)
{
    ncclComm_t handle = NULL;
    return succeeds(ncclCommInitRank(&handle, size, *(const ncclUniqueId *)id, rank), err) ? handle : NULL;
}

static void leave(void *handle)
{
    (void)ncclCommDestroy(handle);
}

static bool exchange(void *handle, struct device *device, const struct transfer *transfers, int size, int rank,
                     struct error *err)
{
    bool ok = succeeds(ncclGroupStart(), err);
    for (int peer = 0; ok && peer < size; peer++) {
        const struct transfer *transfer = &transfers[peer];
        if (peer != rank && transfer->send_size > 0)
            ok = succeeds(ncclSend(transfer->send, transfer->send_size, ncclUint8, peer, handle, cuda_stream(device)),
                          err);
        if (ok && peer != rank && transfer->receive_size > 0)
            ok = succeeds(
                ncclRecv(transfer->receive, transfer->receive_size, ncclUint8, peer, handle, cuda_stream(device)), err);
    }
    return ok && succeeds(ncclGroupEnd(), err);
}

static bool broadcast(void *handle, struct device *device, void *data, size_t size, struct error *err)
{
    return succeeds(ncclBroadcast(data, data, size, ncclUint8, 0, handle, cuda_stream(device)), err);
}

static bool is_healthy(void *handle, struct error *err)
{
    ncclResult_t state = ncclSuccess;
    return succeeds(ncclCommGetAsyncError(handle, &state), err) && (state == ncclInProgress || succeeds(state, err));
}

const struct transport nccl_transport = {make_id, join, leave, exchange, broadcast, is_healthy};
