/* The MPI functions here take the place of the library's, by its profiling interface. */
#include "tests/cuda/trace/peers.h"

#include "base/memory.h"
#include "tests/cuda/trace/recorder.h"

#include <mpi.h>
#include <string.h>

/* What this process pretends to be in each communicator that it has made last. MPI sees one rank in all of them. */
static struct role {
    MPI_Comm mpi;
    int rank, size;
} roles[8];

static struct device *gpu;
static size_t transport_memory; /* for the next call of `join` */

static struct role role_in(MPI_Comm mpi)
{
    for (const struct role *role = roles; role < roles + COUNT_OF(roles); role++)
        if (role->size > 0 && role->mpi == mpi)
            return *role;
    return (struct role){mpi, 0, 1};
}

struct communicator *peers_create(struct communicator *world, int rank, int size)
{
    memmove(roles + 1, roles, sizeof roles - sizeof *roles);
    roles[0] = (struct role){MPI_COMM_NULL, rank, size};
    return communicator_split(world, 0, 0);
}

int MPI_Comm_split(MPI_Comm parent, int color, int key, MPI_Comm *out)
{
    int status = PMPI_Comm_split(parent, color, key, out);
    roles[0].mpi = *out;
    return status;
}

int MPI_Comm_rank(MPI_Comm mpi, int *rank)
{
    *rank = role_in(mpi).rank;
    return MPI_SUCCESS;
}

int MPI_Comm_size(MPI_Comm mpi, int *size)
{
    *size = role_in(mpi).size;
    return MPI_SUCCESS;
}

int MPI_Ibcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm mpi, MPI_Request *request)
{
    (void)root;
    return PMPI_Ibcast(data, count, type, 0, mpi, request);
}

/* collectives/ gathers only bytes. */
int MPI_Iallgather(const void *mine, int size, MPI_Datatype type, void *all, int stride, MPI_Datatype all_type,
                   MPI_Comm mpi, MPI_Request *request)
{
    (void)type, (void)all_type;
    for (int rank = 0; rank < role_in(mpi).size; rank++)
        memmove((char *)all + (size_t)rank * (size_t)stride, mine, (size_t)size);
    *request = MPI_REQUEST_NULL;
    return MPI_SUCCESS;
}

static bool make_id(struct transport_id *id, struct error *err)
{
    (void)err;
    *id = (struct transport_id){0};
    return true;
}

static void *join(const struct transport_id *id, int rank, int size, struct error *err)
{
    (void)id, (void)rank, (void)size;
    return gpu->allocate(gpu, transport_memory, err);
}

static void leave(void *buffers)
{
    gpu->release(gpu, buffers);
}

/* NCCL makes one kernel of a group of sends and receives. */
static bool exchange(void *handle, struct device *device, const struct transfer *transfers, int size, int rank,
                     struct error *err)
{
    (void)handle, (void)device, (void)err;
    size_t bytes = 0;
    for (int peer = 0; peer < size; peer++) {
        const struct transfer *transfer = &transfers[peer];
        if (peer != rank && transfer->send_size > 0)
            recorder_require_memory(transfer->send, transfer->send_size);
        if (peer != rank && transfer->receive_size > 0)
            recorder_require_memory(transfer->receive, transfer->receive_size);
        bytes += peer != rank ? transfer->send_size + transfer->receive_size : 0;
    }
    recorder_add_kernel("ncclSendRecv", bytes);
    return true;
}

bool peers_attach(struct communicator *communicator, struct device *device, int spacing, struct error *err)
{
    static const struct transport transport = {make_id, join, leave, exchange};
    gpu = device;
    transport_memory = tensors_transport_memory(communicator_size(communicator), spacing);
    return tensors_attach(communicator, device, &transport, err);
}
