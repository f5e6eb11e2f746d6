/* The stand-in's CUDA runtime API: device memory, graphs, and a stream that runs its work as late as it may. */
#include "tests/cuda/threads.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <thread>
#include <utility>
#include <vector>

constexpr size_t GUARD = 256;

struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
};

/* The nodes are shared, because a launch in flight may outlive its executable graph. */
struct CUgraphExec_st {
    std::shared_ptr<const CUgraph_st> graph;
};

struct CUevent_st {
    size_t work_before = 0;
};

struct CUstream_st {
    std::deque<std::function<void()>> queue;
    size_t enqueued = 0, done = 0, wanted = 0;
    int communicators = 0;
    bool closing = false;
    CUgraph_st *capture = nullptr;
    std::condition_variable changed;
    std::thread thread;
};

namespace
{

size_t number_from_environment(const char *name, size_t otherwise)
{
    const char *text = getenv(name);
    return text ? (size_t)strtod(text, nullptr) : otherwise;
}

const size_t memory_size = number_from_environment("STAND_IN_MEMORY", 256 << 20);
std::mutex queue_lock, memory_lock;
CUstream_st *the_stream;
char *memory;
std::map<char *, size_t> allocations;
std::map<const char *, size_t> mapped_allocations;
std::map<const void *, int> shared_limits;
size_t declared_bytes; /* for the next launch */

/* Device memory is readable and writable only while one of these scope guards exists. */
struct memory_access {
    std::lock_guard<std::mutex> lock{memory_lock};
    memory_access()
    {
        mprotect(memory, memory_size, PROT_READ | PROT_WRITE);
    }
    ~memory_access()
    {
        mprotect(memory, memory_size, PROT_NONE);
    }
};

/* The stream's thread. It runs work only when the host waits for it, or, while there are communicators, once nothing
 * has been enqueued for 5 ms. */
void run_stream(CUstream_st *stream)
{
    std::unique_lock<std::mutex> lock(queue_lock);
    while (!stream->closing) {
        size_t before = stream->enqueued;
        if (!stream->changed.wait_for(lock, std::chrono::milliseconds(5),
                                      [&] { return stream->wanted > stream->done; }) &&
            stream->communicators > 0 && stream->enqueued == before)
            stream->wanted = stream->enqueued;
        if (stream->wanted <= stream->done)
            continue;
        std::deque<std::function<void()>> due;
        for (; stream->done + due.size() < stream->wanted; stream->queue.pop_front())
            due.push_back(std::move(stream->queue.front()));
        lock.unlock();
        {
            memory_access access;
            for (auto &work : due)
                work();
        }
        lock.lock();
        stream->done += due.size();
        stream->changed.notify_all();
    }
}

void forbid_in_capture(const char *what)
{
    if (the_stream && the_stream->capture)
        stand_in::refuse((std::string(what) + " is not allowed while a graph is being captured").c_str());
}

cudaError_t wait_for(size_t work)
{
    forbid_in_capture("waiting");
    std::unique_lock<std::mutex> lock(queue_lock);
    the_stream->wanted = std::max(the_stream->wanted, work);
    the_stream->changed.notify_all();
    the_stream->changed.wait(lock, [&] { return the_stream->done >= work; });
    return cudaSuccess;
}

bool is_mapped_memory(const char *pointer)
{
    auto next = mapped_allocations.upper_bound(pointer);
    return next != mapped_allocations.begin() && pointer < std::prev(next)->first + std::prev(next)->second;
}

/* Mapped host memory counts as the device's. */
NO_SANITIZE bool is_device_memory(const void *pointer)
{
    return (pointer >= memory && pointer < memory + memory_size) || is_mapped_memory((const char *)pointer);
}

} // namespace

void stand_in::refuse(const char *what)
{
    fprintf(stderr, "stand-in: %s\n", what);
    abort();
}

bool stand_in::is_skipped(const char *name)
{
    static const char *const skipped = getenv("STAND_IN_SKIP");
    return skipped && strcmp(name, skipped) == 0;
}

void stand_in::enqueue(cudaStream_t stream, std::function<void()> work)
{
    std::lock_guard<std::mutex> lock(queue_lock);
    if (!stream || stream != the_stream)
        refuse("work is not on the device's stream");
    if (stream->capture) {
        stream->capture->nodes.push_back(std::move(work));
        return;
    }
    stream->queue.push_back(std::move(work));
    stream->enqueued++;
}

void stand_in::add_communicators(int change)
{
    std::lock_guard<std::mutex> lock(queue_lock);
    the_stream->communicators += change;
}

NO_SANITIZE void stand_in::require_device_memory(const void *pointer, size_t size)
{
    if (!is_device_memory(pointer) || __asan_region_is_poisoned((void *)pointer, size))
        refuse("a range is not all in allocated device memory");
}

extern "C" void cuda_observe_launch(size_t bytes)
{
    declared_bytes = bytes;
}

cudaError_t stand_in::launch(const cudaLaunchConfig_t *config, const void *kernel, std::function<void()> thread)
{
    dim3 grid = config->gridDim, block = config->blockDim;
    size_t shared_bytes = config->dynamicSmemBytes;
    if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x % LANES != 0 || block.x > MAX_THREADS ||
        grid.y * grid.z * block.y * block.z != 1)
        return cudaErrorInvalidConfiguration;
    if (shared_bytes > (size_t)std::max(shared_limits[kernel], 48 << 10))
        return cudaErrorInvalidValue;
    enqueue(config->stream, [=, declared = std::exchange(declared_bytes, 0)] {
        run_grid(grid.x, block.x, shared_bytes, thread);
        if (counting)
            count_launch(kernel, declared);
    });
    return cudaSuccess;
}

/* The limit is the smallest of any supported GPU. */
cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value)
{
    shared_limits[kernel] = value;
    return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value <= 99 << 10 ? cudaSuccess
                                                                                         : cudaErrorInvalidValue;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
           : error == cudaErrorMemoryAllocation   ? "out of memory"
                                                  : "invalid argument";
}

cudaError_t cudaGetLastError()
{
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = 8;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    return cudaRuntimeGetVersion(version);
}

cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *)
{
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int)
{
    *properties = {};
    const char *name = getenv("STAND_IN_GPU");
    snprintf(properties->name, sizeof properties->name, "%s", name ? name : "stand-in");
    properties->totalGlobalMem = memory_size;
    properties->major = 8;
    properties->multiProcessorCount = (int)number_from_environment("STAND_IN_PROCESSORS", 1);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int)
{
    memory = (char *)mmap(nullptr, memory_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(memory, memory_size, MADV_HUGEPAGE); /* every wait calls mprotect, whose cost is per page */
    ASAN_POISON_MEMORY_REGION(memory, memory_size);
    if (stand_in::counting)
        stand_in::start_counts(memory, memory_size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total)
{
    *available = *total = memory_size;
    for (auto [start, size] : allocations)
        *available -= size;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size)
{
    forbid_in_capture("allocating");
    char *start = memory + GUARD;
    for (auto [taken, length] : allocations) {
        if ((size_t)(taken - start) >= size + GUARD)
            break;
        start = taken + (length + 2 * GUARD - 1) / GUARD * GUARD;
    }
    if (size + GUARD > (size_t)(memory + memory_size - start))
        return cudaErrorMemoryAllocation;
    memory_access access;
    allocations[start] = size;
    ASAN_UNPOISON_MEMORY_REGION(start, size);
    *out = memset(start, 0xff, size);
    return cudaSuccess;
}

/* This function does not wait for the stream, since CUDA does not promise to. */
cudaError_t cudaFree(void *pointer)
{
    forbid_in_capture("freeing");
    auto allocation = allocations.find((char *)pointer);
    if (allocation == allocations.end())
        return cudaErrorInvalidValue;
    ASAN_POISON_MEMORY_REGION(pointer, allocation->second);
    allocations.erase(allocation);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags)
{
    forbid_in_capture("allocating");
    *out = malloc(size);
    if (*out && flags & cudaHostAllocMapped)
        mapped_allocations[(const char *)memset(*out, 0xff, size)] = size;
    return *out ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *pointer)
{
    forbid_in_capture("freeing");
    mapped_allocations.erase((const char *)pointer);
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t stream)
{
    const cudaMemcpyKind actual = !is_device_memory(to)     ? cudaMemcpyDeviceToHost
                                  : !is_device_memory(from) ? cudaMemcpyHostToDevice
                                                            : cudaMemcpyDeviceToDevice;
    if ((kind != cudaMemcpyDefault && kind != actual) || !(is_device_memory(to) || is_device_memory(from)))
        return cudaErrorInvalidValue;
    if (actual != cudaMemcpyDeviceToDevice)
        forbid_in_capture("a copy to or from the host");
    stand_in::enqueue(stream, [=] { memcpy(to, from, size); });
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream)
{
    stand_in::require_device_memory(to, size);
    stand_in::enqueue(stream, [=] { memset(to, value, size); });
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
    *stream = the_stream = new CUstream_st;
    the_stream->thread = std::thread(run_stream, the_stream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    wait_for(stream->enqueued);
    queue_lock.lock();
    stream->closing = true;
    queue_lock.unlock();
    stream->thread.join();
    if (stand_in::counting)
        stand_in::write_counts();
    delete stream;
    the_stream = nullptr;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return stand_in::is_skipped(__func__) ? cudaSuccess : wait_for(stream->enqueued);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    forbid_in_capture("recording an event");
    event->work_before = stream->enqueued;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    return stand_in::is_skipped(__func__) ? cudaSuccess : wait_for(event->work_before);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode)
{
    if (stream != the_stream || stream->capture || mode != cudaStreamCaptureModeThreadLocal)
        return cudaErrorInvalidValue;
    stream->capture = new CUgraph_st;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    *graph = std::exchange(stream->capture, nullptr);
    return *graph ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags)
{
    forbid_in_capture("instantiating a graph");
    if (!graph || flags != 0)
        return cudaErrorInvalidValue;
    if (number_from_environment("STAND_IN_NO_GRAPH_MEMORY", 0))
        return cudaErrorMemoryAllocation;
    *out = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
{
    forbid_in_capture("launching a graph");
    stand_in::enqueue(stream, [graph = executable->graph] {
        for (const auto &work : graph->nodes)
            work();
    });
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    delete graph;
    return graph ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    forbid_in_capture("destroying a graph");
    delete executable;
    return executable ? cudaSuccess : cudaErrorInvalidValue;
}
