/* The recording version of the CUDA runtime API, and the entry points through which nvcc's objects register their
 * kernels. */
#include "tests/cuda/trace/recorder.h"

#include "tests/cuda/names.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <map>
#include <utility>
#include <vector>

struct CUgraph_st {
    std::vector<std::pair<std::string, size_t>> kernels; /* names and bytes */
};

namespace
{

constexpr size_t MEMORY = (size_t)78 << 30, GRANULE = 2 << 20;
constexpr int PROCESSORS = 132;

/* No process can map these addresses, so the host faults if it touches one. They are never used twice. */
constexpr uintptr_t FIRST_ADDRESS = (uintptr_t)1 << 62;

struct kernel_entry {
    std::string name;
    size_t shared_limit = 48 << 10;
};

recorded totals;
std::map<std::string, recorded_kernel> by_name;
std::vector<recorded_kernel> sorted_kernels; /* a sorted copy of `by_name`, made by recorder_stop */
CUgraph_st *capture;
size_t declared_bytes; /* for the next launch */

std::map<uintptr_t, size_t> allocations;
uintptr_t next_address = FIRST_ADDRESS;
size_t used_memory, peak_memory, mapped_memory;

/* Kernels are registered before main, and so perhaps before this file's global variables are constructed. */
std::map<const void *, kernel_entry> &registry()
{
    static std::map<const void *, kernel_entry> kernels;
    return kernels;
}

void require(bool condition, const char *message)
{
    if (condition)
        return;
    fprintf(stderr, "gpu-trace: %s\n", message);
    abort();
}

void require_no_capture()
{
    require(!capture, "only kernels, fills and copies within the device may be captured in a graph");
}

size_t round_to_granules(size_t size)
{
    return (size + GRANULE - 1) / GRANULE * GRANULE;
}

bool is_device_memory(const void *address)
{
    return (uintptr_t)address >= FIRST_ADDRESS;
}

/* These two functions hand out and take back addresses. The second returns the size, or 0 for an unknown address. */
void *add_allocation(size_t size)
{
    allocations[next_address] = size;
    return (void *)std::exchange(next_address, next_address + round_to_granules(size) + GRANULE);
}

size_t remove_allocation(void *start)
{
    auto freed = allocations.extract((uintptr_t)start);
    return freed ? freed.mapped() : 0;
}

void count_kernel(const std::string &name, size_t bytes)
{
    totals.kernels++;
    totals.bytes += bytes;
    by_name[name].count++;
    by_name[name].bytes += bytes;
}

cudaError_t count_wait()
{
    require_no_capture();
    totals.waits++;
    return cudaSuccess;
}

} // namespace

void recorder_start()
{
    totals = {};
    by_name.clear();
    sorted_kernels.clear();
}

recorded recorder_stop()
{
    sorted_kernels.clear();
    for (const auto &[name, sums] : by_name)
        sorted_kernels.push_back({name.c_str(), sums.count, sums.bytes});
    std::stable_sort(sorted_kernels.begin(), sorted_kernels.end(), [](auto &a, auto &b) { return a.bytes > b.bytes; });
    return totals;
}

recorded_kernel recorder_kernel(size_t index)
{
    return index < sorted_kernels.size() ? sorted_kernels[index] : recorded_kernel{};
}

size_t recorder_peak_memory()
{
    return peak_memory;
}

void recorder_reset_peak()
{
    peak_memory = used_memory;
}

size_t recorder_mapped_memory()
{
    return mapped_memory;
}

void recorder_add_kernel(const char *name, size_t bytes)
{
    if (capture) {
        capture->kernels.emplace_back(name, bytes);
        return;
    }
    totals.launches++;
    count_kernel(name, bytes);
}

void recorder_require_memory(const void *start, size_t size)
{
    auto next = allocations.upper_bound((uintptr_t)start);
    require(next != allocations.begin() && (uintptr_t)start + size <= std::prev(next)->first + std::prev(next)->second,
            "a range is not all in allocated device memory");
}

extern "C" void cuda_observe_launch(size_t bytes)
{
    declared_bytes = bytes;
}

extern "C" void __cudaRegisterFunction(void **, const char *kernel, char *, const char *mangled, int, uint3 *, uint3 *,
                                       dim3 *, dim3 *, int *)
{
    char *demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    registry()[kernel].name = demangled ? short_kernel_name(demangled) : mangled;
    free(demangled);
}

/* nvcc's objects also link against these functions, but need their results only if a kernel is launched with <<<
 * >>>. */
#define IGNORED(name)       \
    extern "C" void *name() \
    {                       \
        return nullptr;     \
    }
IGNORED(__cudaRegisterFatBinary)
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaGetKernel)
IGNORED(__cudaLaunchKernel)

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t)
{
    return cudaErrorNotSupported;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **)
{
    const kernel_entry &entry = registry().at(kernel);
    if (config->gridDim.x == 0 || config->gridDim.x > INT32_MAX || config->blockDim.x == 0 ||
        config->blockDim.x > 1024 || config->dynamicSmemBytes > entry.shared_limit)
        return cudaErrorInvalidValue;
    recorder_add_kernel(entry.name.c_str(), std::exchange(declared_bytes, 0));
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value)
{
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
        registry().at(kernel).shared_limit = (size_t)value;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size)
{
    require_no_capture();
    if (size > MEMORY - used_memory)
        return cudaErrorMemoryAllocation;
    *out = add_allocation(size);
    used_memory += round_to_granules(size);
    peak_memory = std::max(peak_memory, used_memory);
    return cudaSuccess;
}

cudaError_t cudaFree(void *start)
{
    require_no_capture();
    size_t size = remove_allocation(start);
    used_memory -= round_to_granules(size);
    return size > 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total)
{
    *available = MEMORY - used_memory;
    *total = MEMORY;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags)
{
    bool is_mapped = flags & cudaHostAllocMapped;
    mapped_memory += is_mapped ? size : 0;
    *out = is_mapped ? add_allocation(size) : malloc(size);
    return *out ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *start)
{
    if (is_device_memory(start))
        mapped_memory -= remove_allocation(start);
    else
        free(start);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t)
{
    if (is_device_memory(to))
        recorder_require_memory(to, size);
    if (is_device_memory(from) || !is_device_memory(to))
        recorder_require_memory(from, size);
    if (is_device_memory(to) && is_device_memory(from)) {
        recorder_add_kernel("cudaMemcpyAsync", 2 * size);
        return cudaSuccess;
    }
    require_no_capture();
    if (is_device_memory(to))
        totals.uploads++;
    else
        memset(to, 0, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int, size_t size, cudaStream_t)
{
    recorder_require_memory(to, size);
    recorder_add_kernel("cudaMemsetAsync", size);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t)
{
    return count_wait();
}

cudaError_t cudaEventSynchronize(cudaEvent_t)
{
    return count_wait();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode)
{
    require_no_capture();
    capture = new CUgraph_st;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph)
{
    *graph = std::exchange(capture, nullptr);
    return cudaSuccess;
}

/* An executable graph is a copy of the graph. */
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long)
{
    *out = (cudaGraphExec_t) new CUgraph_st(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t)
{
    require_no_capture();
    totals.launches++;
    for (const auto &[name, bytes] : ((cudaGraph_t)executable)->kernels)
        count_kernel(name, bytes);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    return cudaGraphDestroy((cudaGraph_t)executable);
}

cudaError_t cudaSetDevice(int)
{
    require(allocations.empty(), "the last device has left memory allocated");
    peak_memory = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int)
{
    *properties = {};
    strcpy(properties->name, "recorder");
    properties->major = 9;
    properties->multiProcessorCount = PROCESSORS;
    properties->totalGlobalMem = MEMORY;
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t)
{
    return "a GPU would not accept this";
}

/* These calls have nothing to record. Their handles only have to differ from NULL. */
#define SUCCEEDS(call, ...) \
    cudaError_t call        \
    {                       \
        __VA_ARGS__;        \
        return cudaSuccess; \
    }
SUCCEEDS(cudaGetLastError())
SUCCEEDS(cudaGetDeviceCount(int *count), *count = 1)
SUCCEEDS(cudaDeviceGetByPCIBusId(int *device, const char *), *device = 0)
SUCCEEDS(cudaRuntimeGetVersion(int *version), *version = CUDART_VERSION)
SUCCEEDS(cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
SUCCEEDS(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned), *stream = (cudaStream_t)stream)
SUCCEEDS(cudaStreamDestroy(cudaStream_t))
SUCCEEDS(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned), *event = (cudaEvent_t)event)
SUCCEEDS(cudaEventRecord(cudaEvent_t, cudaStream_t), require_no_capture())
SUCCEEDS(cudaEventDestroy(cudaEvent_t))
