/* The stand-in for the part of NCCL that the module uses. It runs over MPI_COMM_WORLD, on which tinkerd itself sends
 * nothing.
 *
 * As in NCCL, all ranks must destroy a communicator together, and only once no graph holds its transfers. Where NCCL
 * would hang, the stand-in aborts after 30 seconds and says why. */
#include "tests/cuda/stand_in.h"

#include <chrono>
#include <cstring>
#include <memory>
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>
#include <vector>

struct ncclComm {
    int rank, tag;
    std::vector<int> members;                             /* each member's rank in MPI_COMM_WORLD */
    std::shared_ptr<int> token = std::make_shared<int>(); /* each transfer in a stream or a graph has a copy */
};

namespace
{

struct identity {
    int root, tag;
};

struct transfer {
    bool sends;
    void *data;
    int size, peer, tag;
    std::shared_ptr<int> token;
};

bool grouping;
std::vector<transfer> group;
cudaStream_t group_stream;

/* Runs a group's transfers concurrently, and returns when all are done. The data is staged through host memory. */
void run_transfers(const std::vector<transfer> &transfers)
{
    std::vector<MPI_Request> requests(transfers.size());
    std::vector<std::vector<char>> buffers;
    for (const transfer &each : transfers) {
        char *buffer = buffers.emplace_back((char *)each.data, (char *)each.data + each.size).data();
        MPI_Request *request = &requests[buffers.size() - 1];
        if (each.sends)
            MPI_Issend(buffer, each.size, MPI_BYTE, each.peer, each.tag, MPI_COMM_WORLD, request);
        else
            MPI_Irecv(buffer, each.size, MPI_BYTE, each.peer, each.tag, MPI_COMM_WORLD, request);
    }
    for (size_t i = 0; i < transfers.size(); i++) {
        MPI_Status status;
        int size = 0;
        for (int done = 0; MPI_Test(&requests[i], &done, &status), !done;)
            usleep(50);
        if (!transfers[i].sends && (MPI_Get_count(&status, MPI_BYTE, &size), size != transfers[i].size))
            stand_in::refuse("a send and its receive differ in size");
        memcpy(transfers[i].data, buffers[i].data(), size);
    }
}

ncclResult_t add_transfer(bool sends, const void *data, size_t size, ncclDataType_t type, int peer,
                          ncclComm_t communicator, cudaStream_t stream)
{
    if (type != ncclUint8 || peer == communicator->rank)
        return ncclInvalidArgument;
    stand_in::require_device_memory(data, size);
    group.push_back(
        {sends, (void *)data, (int)size, communicator->members.at(peer), communicator->tag, communicator->token});
    group_stream = stream;
    return grouping ? ncclSuccess : ncclGroupEnd();
}

void wait_until(const std::function<bool()> &is_done, const char *message)
{
    auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (; !is_done(); usleep(50))
        if (std::chrono::steady_clock::now() > deadline)
            stand_in::refuse(message);
}

} // namespace

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    static int count;
    identity created;
    MPI_Comm_rank(MPI_COMM_WORLD, &created.root);
    created.tag = 64 * ++count + created.root;
    memcpy(id, &created, sizeof created);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank)
{
    identity shared;
    memcpy(&shared, &id, sizeof shared);
    ncclComm_t communicator = *out = new ncclComm{rank, shared.tag, std::vector<int>(size, shared.root)};
    if (rank > 0) {
        MPI_Send(&rank, 1, MPI_INT, shared.root, shared.tag, MPI_COMM_WORLD);
        MPI_Recv(communicator->members.data(), size, MPI_INT, shared.root, shared.tag, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    }
    for (int i = 1, member; rank == 0 && i < size; i++) {
        MPI_Status status;
        MPI_Recv(&member, 1, MPI_INT, MPI_ANY_SOURCE, shared.tag, MPI_COMM_WORLD, &status);
        communicator->members.at(member) = status.MPI_SOURCE;
    }
    for (int i = 1; rank == 0 && i < size; i++)
        MPI_Send(communicator->members.data(), size, MPI_INT, communicator->members[i], shared.tag, MPI_COMM_WORLD);
    stand_in::add_communicators(1);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator)
{
    wait_until([&] { return communicator->token.use_count() == 1; },
               "a communicator is ended while a graph or a stream uses it");
    std::vector<MPI_Request> requests;
    for (int member : communicator->members) {
        MPI_Isend(nullptr, 0, MPI_BYTE, member, communicator->tag, MPI_COMM_WORLD, &requests.emplace_back());
        MPI_Irecv(nullptr, 0, MPI_BYTE, member, communicator->tag, MPI_COMM_WORLD, &requests.emplace_back());
    }
    auto all_have_arrived = [&] {
        int done = 0;
        MPI_Testall((int)requests.size(), requests.data(), &done, MPI_STATUSES_IGNORE);
        return done != 0;
    };
    wait_until(all_have_arrived, "a communicator is ended by some of its ranks only");
    stand_in::add_communicators(-1);
    delete communicator;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state)
{
    const char *fault = getenv("STAND_IN_NCCL_FAULT");
    *state = communicator->rank == 1 && fault && access(fault, F_OK) == 0 ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart()
{
    grouping = true;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    if (!group.empty())
        stand_in::enqueue(group_stream, [transfers = group] { run_transfers(transfers); });
    group.clear();
    grouping = false;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream)
{
    return add_transfer(true, data, count, type, peer, communicator, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream)
{
    return add_transfer(false, data, count, type, peer, communicator, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream)
{
    ncclResult_t result = communicator->rank != root ? add_transfer(false, to, count, type, root, communicator, stream)
                          : from == to               ? ncclSuccess
                                                     : ncclInvalidArgument;
    for (int peer = 0; communicator->rank == root && peer < (int)communicator->members.size() && result == ncclSuccess;
         peer++)
        result = peer == root ? ncclSuccess : add_transfer(true, from, count, type, peer, communicator, stream);
    return result;
}
