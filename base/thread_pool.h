/* Pinned threads that share loops. The thread that creates the pool is its thread 0 and the only one to call it. */
#pragma once

#include "base/error.h"

#include <stddef.h>

struct thread_pool;

/* Does items [begin, end) of a loop. Which thread gets which items is not fixed, so results must not depend on it. */
typedef void thread_pool_task(const void *job, size_t begin, size_t end, int thread);

/* Pins thread i, the caller included, to the processor with OS index cpus[i]. With NULL, nothing is pinned. */
struct thread_pool *thread_pool_create(int threads, const int *cpus, struct error *err);
void thread_pool_destroy(struct thread_pool *pool);
int thread_pool_threads(const struct thread_pool *pool);

/* Does items [0, count) in runs of `grain`, and returns when all are done. */
void thread_pool_run(struct thread_pool *pool, size_t count, size_t grain, thread_pool_task *task, const void *job);
