/* Bounds the memory of the requests that one tenant's runs execute at once. A large request stays in the journal until
 * it fits, and the tenant's runs get room in the order in which they asked. Only a run's own task calls these. */
#pragma once

#include "base/memory.h"

#include <sys/queue.h>

#define MAX_UNCOUNTED_REQUEST_SIZE (64 * KIB)

struct run;

/* Part of a run. Its link is guarded by the engine's lock, and the rest belongs to the run's task. */
struct request_memory {
    size_t held;
    bool is_queued;
    bool has_asked; /* since the task last woke */
    TAILQ_ENTRY(run) link;
};

/* Returns whether the run may read a request of this size. If not, its task is woken when it should ask again. */
bool request_memory_claim(struct run *run, size_t size);

/* Call each time the run's task returns. It gives back what the run holds, and also its place in the queue if it has
 * not asked again. */
void request_memory_release(struct run *run);
