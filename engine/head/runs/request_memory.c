#include "engine/head/runs/request_memory.h"

#include "engine/head/state.h"

#define MAX_BYTES_PER_TENANT (256 * MIB) /* a larger request runs alone */

/* With the engine's lock held, moves the run into or out of its tenant's queue. */
static void set_queued(struct run *run, bool is_queued)
{
    struct tenant *tenant = run->session->tenant;
    if (is_queued && !run->request_memory.is_queued)
        TAILQ_INSERT_TAIL(&tenant->awaiting_memory, run, request_memory.link);
    else if (!is_queued && run->request_memory.is_queued)
        TAILQ_REMOVE(&tenant->awaiting_memory, run, request_memory.link);
    run->request_memory.is_queued = is_queued;
}

static void wake_first(const struct tenant *tenant)
{
    struct run *first = TAILQ_FIRST(&tenant->awaiting_memory);
    if (first)
        tasks_wake(first->engine->tasks, &first->task);
}

bool request_memory_claim(struct run *run, size_t size)
{
    struct tenant *tenant = run->session->tenant;
    pthread_mutex_lock(&run->engine->lock);
    set_queued(run, true);
    bool granted = run == TAILQ_FIRST(&tenant->awaiting_memory) &&
                   (tenant->executing_bytes == 0 || tenant->executing_bytes + size <= MAX_BYTES_PER_TENANT);
    if (granted) {
        set_queued(run, false);
        tenant->executing_bytes += size;
        run->request_memory.held = size;
        wake_first(tenant);
    }
    pthread_mutex_unlock(&run->engine->lock);
    run->request_memory.has_asked = true;
    return granted;
}

void request_memory_release(struct run *run)
{
    struct request_memory *memory = &run->request_memory;
    if (memory->held > 0 || (memory->is_queued && !memory->has_asked)) {
        pthread_mutex_lock(&run->engine->lock);
        set_queued(run, false);
        run->session->tenant->executing_bytes -= memory->held;
        wake_first(run->session->tenant);
        pthread_mutex_unlock(&run->engine->lock);
    }
    memory->held = 0;
    memory->has_asked = false;
}
