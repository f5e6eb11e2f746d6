/* The host side of the GPU device: opening the GPU, its memory, its one stream, and the CUDA graphs captured from
 * that stream. */
#include "kernels/cuda/cuda.h"

#include "base/text.h"
#include "kernels/cuda/state.h"

#include <stdlib.h>

#define STAGING_HALF (8 * MIB)
#define ALIGNMENT 256

const char cuda_module_version[] = PACKAGE_VERSION;

void cuda_check(const struct cuda *cuda, cudaError_t status, const char *call)
{
    char message[512];
    if (status == cudaSuccess)
        return;
    text_format(message, sizeof message, "%s has failed: %s, at %s", cuda->name, cudaGetErrorString(status), call);
    cuda->fatal(message);
}

void *cuda_stream(struct device *device)
{
    return cuda_of(device)->stream;
}

static void synchronize(struct device *device)
{
    CHECK(cuda_of(device), cudaStreamSynchronize(cuda_of(device)->stream));
    cuda_of(device)->staging_used = 0;
}

static void zero(struct device *device, void *memory, size_t size)
{
    if (size > 0)
        CHECK(cuda_of(device), cudaMemsetAsync(memory, 0, size, cuda_of(device)->stream));
}

/* Returns whether the call ran out of memory. Any other failure is fatal. */
static bool is_out_of_memory(const struct cuda *cuda, cudaError_t status, const char *call)
{
    if (status == cudaErrorMemoryAllocation)
        (void)cudaGetLastError(); /* clears the error, which the next library call would otherwise report as its own */
    else
        cuda_check(cuda, status, call);
    return status == cudaErrorMemoryAllocation;
}

static void *allocate(struct device *device, size_t size, struct error *err)
{
    void *memory = NULL;
    if (is_out_of_memory(cuda_of(device), cudaMalloc(&memory, MAX(size, 1)), "cudaMalloc")) {
        error_set(err, ERROR_SERVER, "out of GPU memory: cannot allocate %s", text_size((double)size).text);
        return NULL;
    }
    zero(device, memory, size);
    return memory;
}

static void release(struct device *device, void *memory)
{
    if (!memory)
        return;
    synchronize(device);
    CHECK(cuda_of(device), cudaFree(memory));
}

/* With unified addressing, which every supported GPU has, kernels reach pinned memory at its host address. Copies leave
 * their direction to CUDA, since either side may be such memory. */
static void *allocate_mapped(struct device *device, size_t size, struct error *err)
{
    void *memory = NULL;
    if (is_out_of_memory(cuda_of(device), cudaHostAlloc(&memory, MAX(size, 1), cudaHostAllocMapped), "cudaHostAlloc")) {
        error_set(err, ERROR_SERVER, "out of host memory: cannot pin %s", text_size((double)size).text);
        return NULL;
    }
    zero(device, memory, size);
    return memory;
}

static void release_mapped(struct device *device, void *memory)
{
    if (!memory)
        return;
    synchronize(device);
    CHECK(cuda_of(device), cudaFreeHost(memory));
}

/* Copies through the staging buffer, so the caller may reuse `host` at once. The host waits only when a half is full
 * and the copies from the other half have not finished. */
static void upload(struct device *device, void *to, const void *host, size_t size)
{
    struct cuda *cuda = cuda_of(device);
    for (size_t done = 0, length; done < size; done += length) {
        if (cuda->staging_used == STAGING_HALF) {
            CHECK(cuda, cudaEventRecord(cuda->staging_copied[cuda->staging_half], cuda->stream));
            cuda->staging_half = !cuda->staging_half;
            cuda->staging_used = 0;
            CHECK(cuda, cudaEventSynchronize(cuda->staging_copied[cuda->staging_half]));
        }
        char *pinned = cuda->staging + (size_t)cuda->staging_half * STAGING_HALF + cuda->staging_used;
        length = MIN(size - done, STAGING_HALF - cuda->staging_used);
        memcpy(pinned, (const char *)host + done, length);
        CHECK(cuda, cudaMemcpyAsync((char *)to + done, pinned, length, cudaMemcpyDefault, cuda->stream));
        cuda->staging_used += ROUND_UP(length, ALIGNMENT);
    }
}

static void download(struct device *device, void *host, const void *from, size_t size)
{
    if (size > 0)
        CHECK(cuda_of(device), cudaMemcpyAsync(host, from, size, cudaMemcpyDefault, cuda_of(device)->stream));
    synchronize(device);
}

static void copy(struct device *device, void *to, const void *from, size_t size)
{
    CHECK(cuda_of(device), cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, cuda_of(device)->stream));
}

static void begin_graph(struct device *device)
{
    CHECK(cuda_of(device), cudaStreamBeginCapture(cuda_of(device)->stream, cudaStreamCaptureModeThreadLocal));
}

static struct graph *end_graph(struct device *device)
{
    const struct cuda *cuda = cuda_of(device);
    cudaGraph_t captured = NULL;
    cudaGraphExec_t graph = NULL;
    CHECK(cuda, cudaStreamEndCapture(cuda->stream, &captured));
    cudaError_t status = cudaGraphInstantiateWithFlags(&graph, captured, 0);
    bool fits = !is_out_of_memory(cuda, status, "cudaGraphInstantiateWithFlags");
    CHECK(cuda, cudaGraphDestroy(captured));
    return fits ? (struct graph *)graph : NULL;
}

static void launch_graph(struct device *device, struct graph *graph)
{
    CHECK(cuda_of(device), cudaGraphLaunch((cudaGraphExec_t)graph, cuda_of(device)->stream));
}

static void destroy_graph(struct device *device, struct graph *graph)
{
    synchronize(device);
    CHECK(cuda_of(device), cudaGraphExecDestroy((cudaGraphExec_t)graph));
}

static void destroy(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    if (cuda->stream)
        synchronize(device);
    blas_destroy(device, cuda->blas);
    release(device, cuda->partial_sums);
    for (int half = 0; half < 2 && cuda->staging_copied[half]; half++)
        CHECK(cuda, cudaEventDestroy(cuda->staging_copied[half]));
    if (cuda->staging)
        CHECK(cuda, cudaFreeHost(cuda->staging));
    if (cuda->stream)
        CHECK(cuda, cudaStreamDestroy(cuda->stream));
    free(device);
}

static void describe(const struct device *device, char *text, size_t size)
{
    const struct cuda *cuda = device->state;
    char blas_text[256];
    blas_describe(cuda, blas_text, sizeof blas_text);
    text_format(text, size, "%s; %s", cuda->hardware, blas_text);
}

static bool succeeds(cudaError_t status, const char *what, struct error *err)
{
    return status == cudaSuccess || fail(err, ERROR_USER, "%s: %s", what, cudaGetErrorString(status));
}

static bool choose_gpu(struct device *device, const struct cuda_options *options, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    int count = 0; /* without a driver, CUDA does not write the count */
    if (!succeeds(cudaGetDeviceCount(&count), "CUDA finds no GPU", err))
        return false;
    int ordinal = options->fallback_index % MAX(count, 1);
    struct cudaDeviceProp properties;
    if (options->pci_address[0] && cudaDeviceGetByPCIBusId(&ordinal, options->pci_address) != cudaSuccess)
        return fail(err, ERROR_USER, "CUDA does not see the GPU at %s", options->pci_address);
    if (!succeeds(cudaGetDeviceProperties(&properties, ordinal), "cannot ask the GPU what it is", err))
        return false;
    text_format(cuda->name, sizeof cuda->name, "CUDA (%s)", properties.name);
    device->threads = properties.multiProcessorCount;
    text_format(cuda->hardware, sizeof cuda->hardware, "%s; compute capability %d.%d; %d multiprocessors",
                properties.name, properties.major, properties.minor, properties.multiProcessorCount);
    if (properties.major < 8)
        return fail(err, ERROR_USER, "%s has compute capability %d.%d, and bf16 needs 8.0", properties.name,
                    properties.major, properties.minor);
    return succeeds(cudaSetDevice(ordinal), "cannot use the GPU", err);
}

/* Creates the stream, the staging buffer and cuBLASLt's state, and then records how much memory is left. */
static bool open_gpu(struct device *device, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    size_t total;
    if (!succeeds(cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking), "cannot make a stream", err) ||
        !succeeds(cudaHostAlloc((void **)&cuda->staging, 2 * STAGING_HALF, cudaHostAllocDefault), "cannot pin memory",
                  err))
        return false;
    for (int half = 0; half < 2; half++)
        if (!succeeds(cudaEventCreateWithFlags(&cuda->staging_copied[half], cudaEventDisableTiming),
                      "cannot make an event", err))
            return false;
    cuda->blas = blas_create(device, err);
    cuda->partial_sums = cuda->blas ? allocate(device, MAX_PARTIAL_SUMS * sizeof(double), err) : NULL;
    return cuda->partial_sums &&
           succeeds(cudaMemGetInfo(&device->memory, &total), "cannot ask for the GPU's memory", err);
}

static void install_basics(struct device *device)
{
    device->destroy = destroy;
    device->describe = describe;
    device->allocate = allocate;
    device->release = release;
    device->upload = upload;
    device->download = download;
    device->copy = copy;
    device->zero = zero;
    device->wait = synchronize;
    device->allocate_mapped = allocate_mapped;
    device->release_mapped = release_mapped;
    device->packed_size = cuda_packed_size;
    device->pack = cuda_pack;
    device->randomize = cuda_randomize;
    device->graphs = (struct graph_ops){begin_graph, end_graph, launch_graph, destroy_graph};
}

struct device *cuda_create(const struct cuda_options *options, struct error *err)
{
    struct {
        struct device device;
        struct cuda cuda;
    } *both = memory_new(1, sizeof *both, err);
    if (!both)
        return NULL;
    struct device *device = &both->device;
    both->cuda.fatal = options->fatal;
    *device = gpu_for_planning(0, 0); /* until the GPU is open */
    device->name = both->cuda.name;
    device->state = &both->cuda;
    install_basics(device);
    cuda_install_linear(device);
    cuda_install_attention(device);
    cuda_install_indexer(device);
    cuda_install_latent(device);
    cuda_install_recurrence(device);
    cuda_install_rows(device);
    cuda_install_streams(device);
    cuda_install_ngrams(device);
    cuda_install_vision(device);
    cuda_install_dimuon(device);
    cuda_install_logits(device);
    if (choose_gpu(device, options, err) && open_gpu(device, err))
        return device;
    destroy(device);
    return NULL;
}
