#include "model/memory/pool.h"

#include "base/memory.h"
#include "base/text.h"

#include <limits.h>

#define SIZE_UNIT (4 * KIB) /* ranks compare sizes in this unit, so that they fit in an int */
#define SPARE_DIVISOR 4     /* a shared pass buffer may have its size divided by this to spare */

static int in_units(size_t size)
{
    return (int)MIN(size / SIZE_UNIT, (size_t)INT_MAX);
}

void memory_pool_init(struct memory_pool *pool, struct device *device, struct communicator *replica, size_t capacity)
{
    *pool = (struct memory_pool){device, replica};
    pool->capacity = memory_pool_agree_limit(pool, capacity);
}

size_t memory_pool_agree_limit(struct memory_pool *pool, size_t limit)
{
    return (size_t)collective_minimum(pool->replica, in_units(limit)) * SIZE_UNIT;
}

size_t memory_pool_agree_size(struct memory_pool *pool, size_t size)
{
    return (size_t)collective_maximum(pool->replica, in_units(ROUND_UP(size, SIZE_UNIT))) * SIZE_UNIT;
}

void memory_pool_drain_steps(struct memory_pool *pool)
{
    if (pool->cache_owner.drain)
        pool->cache_owner.drain(pool->cache_owner.context);
}

static void release_pass_buffer(struct memory_pool *pool)
{
    if (!pool->pass_buffer)
        return;
    memory_pool_drain_steps(pool);
    pool->device->release(pool->device, pool->pass_buffer);
    pool->pass_buffer = NULL;
    pool->pass_buffer_size = 0;
    pool->pass_buffer_serial++;
}

void memory_pool_destroy(struct memory_pool *pool)
{
    release_pass_buffer(pool);
}

static size_t saturating_subtract(size_t size, size_t taken)
{
    return size - MIN(size, taken);
}

static size_t unused(const struct memory_pool *pool)
{
    return saturating_subtract(pool->capacity, pool->adapters + pool->cache + pool->pass_buffer_size);
}

static size_t cache_in_use(const struct memory_pool *pool)
{
    return pool->cache > 0 ? pool->cache_owner.in_use(pool->cache_owner.context) : 0;
}

static void shrink_cache(struct memory_pool *pool, size_t limit)
{
    if (pool->cache > limit)
        pool->cache_owner.shrink(pool->cache_owner.context, limit);
}

/* Allocates on every rank of the replica, or on none. */
static void *try_to_allocate(struct memory_pool *pool, size_t size, struct error *err)
{
    void *memory = pool->device->allocate(pool->device, size, err);
    if (collective_agree(pool->replica, memory != NULL, err))
        return memory;
    pool->device->release(pool->device, memory);
    return NULL;
}

/* Allocates for an adapter or the pass buffer, to which the KV cache gives way. If another program has taken memory,
 * the device has less than the pool's accounts say, so a failure is retried after freeing all that nothing is using. */
static void *allocate_with_eviction(struct memory_pool *pool, size_t size, struct error *err)
{
    if (size > unused(pool))
        release_pass_buffer(pool);
    shrink_cache(pool, saturating_subtract(pool->capacity, pool->adapters + pool->pass_buffer_size + size));
    void *memory = try_to_allocate(pool, size, err);
    if (memory)
        return memory;
    release_pass_buffer(pool);
    shrink_cache(pool, cache_in_use(pool));
    memory = try_to_allocate(pool, size, err);
    if (!memory) {
        struct error cause = *err;
        error_set(err, ERROR_SERVER,
                  "%.300s, though %s should be free: see whether another program is using the memory", cause.message,
                  text_size((double)unused(pool)).text);
    }
    return memory;
}

bool memory_pool_can_fit(const struct memory_pool *pool, size_t size)
{
    return size <= saturating_subtract(pool->capacity, pool->adapters);
}

static bool check_fit(const struct memory_pool *pool, size_t size, const char *advice, struct error *err)
{
    return memory_pool_can_fit(pool, size) ||
           fail(err, ERROR_SERVER, "out of %s: it needs %s, and there is %s beside the weights and %s of adapters; %s",
                device_is_gpu(pool->device) ? "GPU memory" : "memory", text_size((double)size).text,
                text_size((double)saturating_subtract(pool->capacity, pool->adapters)).text,
                text_size((double)pool->adapters).text, advice);
}

void *memory_pool_add_adapter(struct memory_pool *pool, size_t size, struct error *err)
{
    const char *advice = size > pool->capacity
                             ? "use a lower LoRA rank"
                             : "use a lower LoRA rank, or lower --adapter-memory so that runs take turns";
    void *memory = check_fit(pool, size, advice, err) ? allocate_with_eviction(pool, size, err) : NULL;
    pool->adapters += memory ? size : 0;
    return memory;
}

void memory_pool_remove_adapter(struct memory_pool *pool, void *memory, size_t size)
{
    pool->device->release(pool->device, memory);
    pool->adapters -= size;
}

size_t memory_pool_cache_limit(const struct memory_pool *pool)
{
    return saturating_subtract(pool->capacity, pool->adapters + MAX(pool->decode_headroom, pool->training_headroom));
}

void *memory_pool_add_cache(struct memory_pool *pool, size_t size)
{
    struct error ignored; /* the cache manages with the memory that it has */
    if (size > unused(pool))
        release_pass_buffer(pool);
    void *memory = try_to_allocate(pool, size, &ignored);
    pool->cache += memory ? size : 0;
    return memory;
}

void memory_pool_remove_cache(struct memory_pool *pool, void *memory, size_t size)
{
    memory_pool_drain_steps(pool);
    pool->device->release(pool->device, memory);
    pool->cache -= size;
}

size_t memory_pool_pass_buffer_limit(const struct memory_pool *pool)
{
    return saturating_subtract(pool->capacity, pool->adapters + cache_in_use(pool));
}

/* `remedy` says how the client can ask for less. */
static bool reserve(struct memory_pool *pool, size_t size, const char *remedy, struct error *err)
{
    memory_pool_drain_steps(pool);
    if (size <= pool->pass_buffer_size)
        return true;
    char advice[160];
    text_format(advice, sizeof advice, "raise %s--ranks-per-replica, or %s",
                device_is_gpu(pool->device) ? "" : "--host-memory or ", remedy);
    if (!pool->may_overcommit && !check_fit(pool, size, advice, err)) {
        pool->refused_size = size;
        return false;
    }
    release_pass_buffer(pool);
    pool->pass_buffer = allocate_with_eviction(pool, size, err);
    pool->pass_buffer_size = pool->pass_buffer ? size : 0;
    return pool->pass_buffer != NULL;
}

bool memory_pool_reserve_pass_buffer(struct memory_pool *pool, size_t size, struct error *err)
{
    return reserve(pool, size, "use shorter sequences, a lower LoRA rank or a lower --token-budget", err);
}

bool memory_pool_reserve_for_images(struct memory_pool *pool, size_t size, struct error *err)
{
    return reserve(pool, size, "scale the image down", err);
}

bool memory_pool_share_pass_buffer(struct memory_pool *pool, size_t size, struct error *err)
{
    size_t roomy = MIN(size + size / SPARE_DIVISOR, saturating_subtract(pool->capacity, pool->adapters + pool->cache));
    return size <= pool->pass_buffer_size || (roomy > size && memory_pool_reserve_pass_buffer(pool, roomy, err)) ||
           memory_pool_reserve_pass_buffer(pool, size, err);
}

void memory_pool_allow_overcommit(struct memory_pool *pool, bool allowed)
{
    pool->may_overcommit = allowed && !device_is_gpu(pool->device);
    if (pool->adapters + pool->pass_buffer_size > pool->capacity)
        release_pass_buffer(pool);
}
