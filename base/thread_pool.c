#include "base/thread_pool.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/progress.h"
#include "base/thread.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

/* An idle thread spins for this long before it sleeps, which is enough to bridge the gaps between the loops of a
 * pass. */
#define SPIN_SECONDS 500e-6
#define SPINS_PER_YIELD 64

struct member {
    struct thread_pool *pool;
    struct thread thread;
    int index, cpu;
};

struct thread_pool {
    /* The current loop. Thread 0 writes these fields only while `unfinished` is zero, and a thread reads them only
     * after it has claimed a chunk, so they need no lock. */
    thread_pool_task *task;
    const void *argument;
    size_t count, grain, chunks;
    atomic_size_t unclaimed, unfinished; /* counts of chunks */

    atomic_bool closing;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;

    int threads;
    struct member members[];
};

static void pin(int cpu)
{
    cpu_set_t *set = cpu >= 0 ? CPU_ALLOC(cpu + 1) : NULL;
    if (!set)
        return;
    size_t size = CPU_ALLOC_SIZE(cpu + 1);
    CPU_ZERO_S(size, set);
    CPU_SET_S(cpu, size, set);
    (void)sched_setaffinity(0, size, set); /* a failure to pin costs only speed */
    CPU_FREE(set);
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(struct thread_pool *pool)
{
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static bool is_finished(struct thread_pool *pool)
{
    return atomic_load(&pool->unfinished) == 0;
}

static void wait_until(struct thread_pool *pool, bool (*ready)(struct thread_pool *))
{
    for (double start = clock_now(); clock_now() - start < SPIN_SECONDS; sched_yield())
        for (int i = 0; i < SPINS_PER_YIELD; i++, relax())
            if (ready(pool))
                return;
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (!ready(pool))
        pthread_cond_wait(&pool->changed, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake(struct thread_pool *pool)
{
    if (atomic_load(&pool->sleepers) > 0) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->changed);
        pthread_mutex_unlock(&pool->lock);
    }
}

/* Claims and runs chunks until none is unclaimed. */
static void work(struct thread_pool *pool, int thread)
{
    size_t left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1))
            continue;
        size_t begin = (pool->chunks - left) * pool->grain;
        pool->task(pool->argument, begin, MIN(begin + pool->grain, pool->count), thread);
        progress_advance();
        if (atomic_fetch_sub(&pool->unfinished, 1) == 1 && thread != 0)
            wake(pool);
        left = atomic_load(&pool->unclaimed);
    }
}

static void *serve(void *argument)
{
    struct member *member = argument;
    pin(member->cpu);
    while (!atomic_load(&member->pool->closing)) {
        wait_until(member->pool, has_work);
        work(member->pool, member->index);
    }
    return NULL;
}

struct thread_pool *thread_pool_create(int threads, const int *cpus, struct error *err)
{
    struct thread_pool *pool = memory_new(1, sizeof *pool + (size_t)threads * sizeof pool->members[0], err);
    if (!pool)
        return NULL;
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    for (int i = 1; i < threads; i++) {
        struct member *member = &pool->members[i];
        *member = (struct member){.pool = pool, .index = i, .cpu = cpus ? cpus[i] : -1};
        if (!thread_start(&member->thread, "compute", serve, member, err)) {
            thread_pool_destroy(pool);
            return NULL;
        }
    }
    pin(cpus ? cpus[0] : -1);
    return pool;
}

void thread_pool_destroy(struct thread_pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    wake(pool);
    for (int i = 1; i < pool->threads; i++)
        thread_join(&pool->members[i].thread);
    free(pool);
}

int thread_pool_threads(const struct thread_pool *pool)
{
    return pool->threads;
}

void thread_pool_run(struct thread_pool *pool, size_t count, size_t grain, thread_pool_task *task, const void *argument)
{
    if (count <= grain) {
        if (count > 0)
            task(argument, 0, count, 0);
        progress_advance();
        return;
    }
    pool->task = task;
    pool->argument = argument;
    pool->count = count;
    pool->grain = grain;
    pool->chunks = CEIL_DIV(count, grain);
    atomic_store(&pool->unfinished, pool->chunks);
    atomic_store(&pool->unclaimed, pool->chunks);
    wake(pool);
    work(pool, 0);
    if (!is_finished(pool))
        wait_until(pool, is_finished);
}
