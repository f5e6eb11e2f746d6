/* The CPU device's memory, and the choice of instruction set. The kernels themselves are in kernels/cpu/ops/. */
#include "kernels/cpu/cpu.h"

#include "base/memory.h"
#include "base/text.h"
#include "kernels/cpu/weights.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ASSUMED_CACHE_SIZE (512 * KIB)
#define HEADER_SIZE 64 /* an allocation's header holds its size, and keeps its data aligned to a cache line */

static const struct {
    const char *name;
    void (*install)(struct device *device);
} targets[] = {
#if defined(__x86_64__)
    {"avx512", cpu_install_avx512},
    {"avx2", cpu_install_avx2},
#endif
    {"portable", cpu_install_portable},
};

const char *const *cpu_targets(void)
{
#if defined(__x86_64__)
    static const char *const names[] = {"avx512", "avx2", "portable", NULL};
    /* Every processor with AVX2 and FMA also has F16C, which the avx2 target needs. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return names + 2;
    return __builtin_cpu_supports("avx512f") ? names : names + 1;
#else
    static const char *const names[] = {"portable", NULL};
    return names;
#endif
}

static void *allocate(struct device *device, size_t size, struct error *err)
{
    (void)device;
    size_t total = size + HEADER_SIZE;
    char *memory = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        error_set(err, ERROR_SERVER, "out of memory: cannot allocate %s", text_size((double)size).text);
        return NULL;
    }
    memcpy(memory, &total, sizeof total);
    return memory + HEADER_SIZE;
}

static void release(struct device *device, void *memory)
{
    (void)device;
    if (!memory)
        return;
    char *start = (char *)memory - HEADER_SIZE;
    size_t total;
    memcpy(&total, start, sizeof total);
    munmap(start, total);
}

static void copy(struct device *device, void *to, const void *from, size_t size)
{
    (void)device;
    memcpy(to, from, size);
}

static void zero(struct device *device, void *memory, size_t size)
{
    (void)device;
    memset(memory, 0, size);
}

static void wait_for_nothing(struct device *device)
{
    (void)device;
}

static void destroy(struct device *device)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_destroy(cpu->thread_pool);
    release(device, cpu->blocks);
    free(device);
}

/* Installs the operations of the target named `wanted`, or of the best target if `wanted` is NULL. */
static bool install(struct device *device, const char *wanted, struct error *err)
{
    const char *const *name = cpu_targets();
    while (wanted && *name && !text_equal(*name, wanted))
        name++;
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        if (text_equal(targets[i].name, *name)) {
            device->name = targets[i].name;
            targets[i].install(device);
            return true;
        }
    }
    return fail(err, ERROR_USER, "this processor cannot run the %s kernels", wanted);
}

/* Returns a CPU device without its compute operations and its state. */
static struct device device_template(int threads)
{
    return (struct device){
        .activations = DTYPE_F32,
        .logits_per_chunk = 12 * MIB,
        .threads = threads,
        .max_head_size = INT_MAX,
        .max_state_size = INT_MAX,
        .destroy = destroy,
        .allocate = allocate,
        .release = release,
        .upload = copy,
        .download = copy,
        .copy = copy,
        .zero = zero,
        .wait = wait_for_nothing,
        .weight_layout = "cpu-panels-1",
        .packed_size = cpu_packed_size,
        .pack = cpu_pack,
        .randomize = cpu_randomize,
    };
}

struct device cpu_for_planning(int threads)
{
    struct device device = device_template(threads);
    cpu_install_portable(&device);
    return device;
}

struct device *cpu_create(const struct cpu_options *options, struct error *err)
{
    struct {
        struct device device;
        struct cpu cpu;
    } *both = memory_new(1, sizeof *both, err);
    if (!both)
        return NULL;
    struct device *device = &both->device;
    struct cpu *cpu = &both->cpu;
    *device = device_template(options->threads);
    device->state = cpu;
    /* A thread's packed block gets half of its level 2 cache. The other half is for the activations. */
    size_t cache_size = options->cache_size ? options->cache_size : ASSUMED_CACHE_SIZE;
    cpu->block_floats = ROUND_UP(MIN(MAX(cache_size, 256 * KIB), 2 * MIB) / 2 / sizeof(float), LANES);
    cpu->blocks = allocate(device, (size_t)options->threads * cpu->block_floats * sizeof(float), err);
    cpu->thread_pool = cpu->blocks ? thread_pool_create(options->threads, options->cpus, err) : NULL;
    if (!cpu->thread_pool || !install(device, options->target, err)) {
        destroy(device);
        return NULL;
    }
    return device;
}
