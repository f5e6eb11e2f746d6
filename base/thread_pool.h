/* A pool of threads for parallel loops, like OpenMP's `parallel for` with a dynamic schedule. The thread that creates
 * the pool is its thread 0, takes part in every loop, and is the only thread that may call these functions. */
#pragma once

#include "base/error.h"

#include <stddef.h>

struct thread_pool;

/* Runs iterations [begin, end) of a loop on the pool's thread number `thread`. Which thread gets which iterations
 * varies, so results must not depend on it. */
typedef void thread_pool_task(const void *argument, size_t begin, size_t end, int thread);

/* Creates a pool of `threads` threads, counting the caller. Thread i is pinned to the processor with the OS index
 * cpus[i], unless `cpus` is NULL. */
struct thread_pool *thread_pool_create(int threads, const int *cpus, struct error *err);
void thread_pool_destroy(struct thread_pool *pool);
int thread_pool_threads(const struct thread_pool *pool);

/* Runs iterations [0, count) in chunks of `grain`, each one call of `task` with `argument`, and returns when all have
 * finished. */
void thread_pool_run(struct thread_pool *pool, size_t count, size_t grain, thread_pool_task *task,
                     const void *argument);
