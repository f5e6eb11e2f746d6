/* The GPU's memory, its one stream, and its weight layout. */
#include "kernels/cuda/cuda.h"

#include "base/text.h"
#include "kernels/cuda/state.h"

#include <stdlib.h>

#define STAGING_HALF (8 * MIB)
#define ALIGNMENT 256
#define LEAST_DESCRIPTION (64 * KIB)
#define OPERAND_SHARE 128 /* one part in so many of the memory */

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

static void drain(struct device *device)
{
    CHECK(cuda_of(device), cudaStreamSynchronize(cuda_of(device)->stream));
}

static void zero(struct device *device, void *memory, size_t size)
{
    if (size > 0)
        CHECK(cuda_of(device), cudaMemsetAsync(memory, 0, size, cuda_of(device)->stream));
}

static void *allocate(struct device *device, size_t size, struct error *err)
{
    void *memory = NULL;
    cudaError_t status = cudaMalloc(&memory, MAX(size, 1));
    if (status == cudaErrorMemoryAllocation) {
        (void)cudaGetLastError(); /* or the next library to look would take it for its own */
        error_set(err, ERROR_SERVER, "out of GPU memory: cannot allocate %s", text_size((double)size).text);
        return NULL;
    }
    cuda_check(cuda_of(device), status, "cudaMalloc");
    zero(device, memory, size);
    return memory;
}

static void release(struct device *device, void *memory)
{
    if (!memory)
        return;
    drain(device);
    CHECK(cuda_of(device), cudaFree(memory));
}

static void upload(struct device *device, void *to, const void *host, size_t size)
{
    struct cuda *cuda = cuda_of(device);
    for (size_t done = 0, part; done < size; done += part) {
        if (cuda->staged == STAGING_HALF) {
            CHECK(cuda, cudaEventRecord(cuda->drained[cuda->half], cuda->stream));
            cuda->half = !cuda->half;
            cuda->staged = 0;
            CHECK(cuda, cudaEventSynchronize(cuda->drained[cuda->half]));
        }
        char *pinned = cuda->staging + (size_t)cuda->half * STAGING_HALF + cuda->staged;
        part = MIN(size - done, STAGING_HALF - cuda->staged);
        memcpy(pinned, (const char *)host + done, part);
        CHECK(cuda, cudaMemcpyAsync((char *)to + done, pinned, part, cudaMemcpyHostToDevice, cuda->stream));
        cuda->staged += ROUND_UP(part, ALIGNMENT);
    }
}

static void download(struct device *device, void *host, const void *from, size_t size)
{
    if (size > 0)
        CHECK(cuda_of(device), cudaMemcpyAsync(host, from, size, cudaMemcpyDeviceToHost, cuda_of(device)->stream));
    drain(device);
}

static void copy(struct device *device, void *to, const void *from, size_t size)
{
    CHECK(cuda_of(device), cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, cuda_of(device)->stream));
}

void *cuda_borrow(struct device *device, size_t size)
{
    struct cuda *cuda = cuda_of(device);
    if (size > cuda->descriptions.size / 2)
        cuda->fatal("an operation has exceeded the demand that was reserved for it");
    if (cuda->described + size > cuda->descriptions.size)
        cuda->described = 0;
    void *memory = cuda->descriptions.memory + cuda->described;
    cuda->described += ROUND_UP(size, ALIGNMENT);
    return memory;
}

const void *cuda_describe(struct device *device, const void *host, size_t size)
{
    void *memory = cuda_borrow(device, size);
    upload(device, memory, host, size);
    return memory;
}

/* What there was stays if there is no room for more. */
static bool grow(struct device *device, struct area *area, size_t size, struct error *err)
{
    char *memory = size > area->size ? allocate(device, size, err) : NULL;
    if (memory) {
        release(device, area->memory);
        *area = (struct area){memory, size};
    }
    return size <= area->size;
}

static bool reserve(struct device *device, const struct demand *demand, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    if (demand->head_size > LARGEST_HEAD || demand->state_size > LARGEST_STATE)
        return fail(err, ERROR_USER,
                    "on a GPU, head_dim may be %d at most, and a linear attention's %d: use --device cpu", LARGEST_HEAD,
                    LARGEST_STATE);
    size_t description = ROUND_UP(LEAST_DESCRIPTION + demand->entries * ENTRY_SIZE, MIB);
    if (2 * description > cuda->descriptions.size) {
        void *notes = memory_new(description, 1, err);
        if (!notes)
            return false;
        free(cuda->notes);
        cuda->notes = notes;
    }
    size_t one_tile = ROW_TILE * ((size_t)demand->width + (size_t)2 * PADDING) * sizeof(float);
    return grow(device, &cuda->descriptions, 2 * description, err) &&
           grow(device, &cuda->operands, MAX(one_tile, device->memory / OPERAND_SHARE), err) &&
           grow(device, &cuda->slices, ROUND_UP(MOST_SLICES * demand->lows * sizeof(float) + 1, MIB), err);
}

static size_t packed_size(const struct matrix *shape)
{
    return ROUND_UP((size_t)shape->outputs, PADDING) * ROUND_UP((size_t)shape->inputs, PADDING) * sizeof(uint16_t);
}

/* Row-major bf16, rounded to the nearest, and padded with zeros. */
static void pack(const struct matrix *source, size_t stride, void *host)
{
    size_t inputs = (size_t)source->inputs;
    uint16_t *to = memset(host, 0, packed_size(source));
    for (size_t row = 0; row < (size_t)source->outputs; row++, to += ROUND_UP(inputs, PADDING)) {
        if (source->dtype == DTYPE_BF16)
            memcpy(to, (const char *)source->data + row * stride * sizeof *to, inputs * sizeof *to);
        for (size_t i = 0; source->dtype != DTYPE_BF16 && i < inputs; i++)
            to[i] = bf16_from_float(dtype_read(source->dtype, source->data, row * stride + i));
    }
}

static const void *share(struct device *device, const void *host, size_t size, struct error *err)
{
    void *view = allocate(device, size, err);
    if (view)
        upload(device, view, host, size);
    return view;
}

static void forget_view(struct device *device, const void *view)
{
    release(device, (void *)view);
}

static void destroy(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    if (cuda->stream)
        drain(device);
    blas_destroy(device, cuda->blas);
    release(device, cuda->descriptions.memory);
    release(device, cuda->operands.memory);
    release(device, cuda->slices.memory);
    for (int half = 0; half < 2 && cuda->drained[half]; half++)
        CHECK(cuda, cudaEventDestroy(cuda->drained[half]));
    if (cuda->staging)
        CHECK(cuda, cudaFreeHost(cuda->staging));
    if (cuda->stream)
        CHECK(cuda, cudaStreamDestroy(cuda->stream));
    free(cuda->notes);
    free(device);
}

static bool succeeds(cudaError_t status, const char *what, struct error *err)
{
    return status == cudaSuccess || fail(err, ERROR_USER, "%s: %s", what, cudaGetErrorString(status));
}

static bool choose_gpu(struct cuda *cuda, const struct cuda_options *options, struct error *err)
{
    int count = 0; /* without a driver it is left unwritten */
    if (!succeeds(cudaGetDeviceCount(&count), "CUDA finds no GPU", err))
        return false;
    int ordinal = options->turn % MAX(count, 1);
    struct cudaDeviceProp properties;
    if (options->address[0] && cudaDeviceGetByPCIBusId(&ordinal, options->address) != cudaSuccess)
        return fail(err, ERROR_USER, "CUDA does not see the GPU at %s", options->address);
    if (!succeeds(cudaGetDeviceProperties(&properties, ordinal), "cannot ask the GPU what it is", err))
        return false;
    text_format(cuda->name, sizeof cuda->name, "CUDA (%s)", properties.name);
    cuda->processors = properties.multiProcessorCount;
    if (properties.major < 8)
        return fail(err, ERROR_USER, "%s has compute capability %d.%d, and bf16 needs 8.0", properties.name,
                    properties.major, properties.minor);
    return succeeds(cudaSetDevice(ordinal), "cannot use the GPU", err);
}

static bool open_gpu(struct device *device, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    size_t total;
    if (!succeeds(cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking), "cannot make a stream", err) ||
        !succeeds(cudaHostAlloc((void **)&cuda->staging, 2 * STAGING_HALF, cudaHostAllocDefault), "cannot pin memory",
                  err))
        return false;
    for (int half = 0; half < 2; half++)
        if (!succeeds(cudaEventCreateWithFlags(&cuda->drained[half], cudaEventDisableTiming), "cannot make an event",
                      err))
            return false;
    cuda->blas = blas_create(device, err);
    return cuda->blas && succeeds(cudaMemGetInfo(&device->memory, &total), "cannot ask for the GPU's memory", err) &&
           reserve(device, &(struct demand){0}, err);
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
    *device = (struct device){
        .name = both->cuda.name,
        .operands = DTYPE_BF16,
        .chunk_logits = 128 * MIB,
        .state = &both->cuda,
        .destroy = destroy,
        .allocate = allocate,
        .release = release,
        .upload = upload,
        .download = download,
        .copy = copy,
        .zero = zero,
        .wait = drain,
        .reserve = reserve,
        .packing = "bf16-rows-1",
        .packed_size = packed_size,
        .pack = pack,
        .share = share,
        .unshare = forget_view,
    };
    cuda_install_linear(device);
    cuda_install_attention(device);
    cuda_install_recurrence(device);
    cuda_install_routing(device);
    cuda_install_rowwise(device);
    cuda_install_softmax(device);
    if (choose_gpu(&both->cuda, options, err) && open_gpu(device, err))
        return device;
    destroy(device);
    return NULL;
}
