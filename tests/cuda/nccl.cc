/* The part of NCCL that the module uses, over MPI_COMM_WORLD, which tinkerd itself leaves alone.
 *
 * As in NCCL, a communicator is ended by all its ranks together, and only once no graph holds its transfers. Where NCCL
 * would wait for ever, this gives up after a while and says why. */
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
    std::vector<int> members;                             /* their ranks in the world */
    std::shared_ptr<int> token = std::make_shared<int>(); /* each transfer in a stream or a graph has a copy */
};

namespace
{

struct identity {
    int founder, tag;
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

/* They progress together, and the stream goes on when all are over. Data bounces through host memory. */
void carry_out(const std::vector<transfer> &transfers)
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

ncclResult_t add(bool sends, const void *data, size_t size, ncclDataType_t type, int peer, ncclComm_t link,
                 cudaStream_t stream)
{
    if (type != ncclUint8 || peer == link->rank)
        return ncclInvalidArgument;
    stand_in::require_device_memory(data, size);
    group.push_back({sends, (void *)data, (int)size, link->members.at(peer), link->tag, link->token});
    group_stream = stream;
    return grouping ? ncclSuccess : ncclGroupEnd();
}

void await(const std::function<bool()> &is_over, const char *complaint)
{
    auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (; !is_over(); usleep(50))
        if (std::chrono::steady_clock::now() > deadline)
            stand_in::refuse(complaint);
}

} // namespace

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    static int made;
    identity own;
    MPI_Comm_rank(MPI_COMM_WORLD, &own.founder);
    own.tag = 64 * ++made + own.founder;
    memcpy(id, &own, sizeof own);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank)
{
    identity shared;
    memcpy(&shared, &id, sizeof shared);
    ncclComm_t link = *out = new ncclComm{rank, shared.tag, std::vector<int>(size, shared.founder)};
    if (rank > 0) {
        MPI_Send(&rank, 1, MPI_INT, shared.founder, shared.tag, MPI_COMM_WORLD);
        MPI_Recv(link->members.data(), size, MPI_INT, shared.founder, shared.tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    for (int i = 1, member; rank == 0 && i < size; i++) {
        MPI_Status status;
        MPI_Recv(&member, 1, MPI_INT, MPI_ANY_SOURCE, shared.tag, MPI_COMM_WORLD, &status);
        link->members.at(member) = status.MPI_SOURCE;
    }
    for (int i = 1; rank == 0 && i < size; i++)
        MPI_Send(link->members.data(), size, MPI_INT, link->members[i], shared.tag, MPI_COMM_WORLD);
    stand_in::count_communicators(1);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t link)
{
    await([&] { return link->token.use_count() == 1; }, "a communicator is ended while a graph or a stream uses it");
    std::vector<MPI_Request> requests;
    for (int member : link->members) {
        MPI_Isend(nullptr, 0, MPI_BYTE, member, link->tag, MPI_COMM_WORLD, &requests.emplace_back());
        MPI_Irecv(nullptr, 0, MPI_BYTE, member, link->tag, MPI_COMM_WORLD, &requests.emplace_back());
    }
    auto all_have_come = [&] {
        int done = 0;
        MPI_Testall((int)requests.size(), requests.data(), &done, MPI_STATUSES_IGNORE);
        return done != 0;
    };
    await(all_have_come, "a communicator is ended by some of its ranks only");
    stand_in::count_communicators(-1);
    delete link;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t link, ncclResult_t *state)
{
    const char *fault = getenv("STAND_IN_NCCL_FAULT");
    *state = link->rank == 1 && fault && access(fault, F_OK) == 0 ? ncclRemoteError : ncclSuccess;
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
        stand_in::enqueue(group_stream, [transfers = group] { carry_out(transfers); });
    group.clear();
    grouping = false;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t link,
                      cudaStream_t stream)
{
    return add(true, data, count, type, peer, link, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t link, cudaStream_t stream)
{
    return add(false, data, count, type, peer, link, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t link,
                           cudaStream_t stream)
{
    ncclResult_t result = link->rank != root ? add(false, to, count, type, root, link, stream)
                          : from == to       ? ncclSuccess
                                             : ncclInvalidArgument;
    for (int peer = 0; link->rank == root && peer < (int)link->members.size() && result == ncclSuccess; peer++)
        result = peer == root ? ncclSuccess : add(true, from, count, type, peer, link, stream);
    return result;
}
