#include "base/progress.h"

#include <stdatomic.h>

/* Every computing thread reads `advanced` all the time, so it has a cache line to itself. */
static struct {
    _Alignas(128) atomic_bool advanced;
    _Alignas(128) atomic_bool polled_peers, watching;
    atomic_uint_least64_t command, blocking_collectives;
    atomic_int stage;
} signs = {.command = PROGRESS_NO_COMMAND};

static _Thread_local bool is_watched;

void progress_watch(bool watched)
{
    progress_advance();
    is_watched = watched;
    atomic_store(&signs.watching, watched);
}

void progress_set_stage(int stage)
{
    atomic_store(&signs.stage, stage);
}

void progress_set_command(uint64_t command)
{
    progress_advance();
    atomic_store(&signs.command, command);
    atomic_store(&signs.blocking_collectives, 0);
}

void progress_advance(void)
{
    if (!atomic_load_explicit(&signs.advanced, memory_order_relaxed))
        atomic_store_explicit(&signs.advanced, true, memory_order_relaxed);
}

void progress_advance_if_watched(void)
{
    if (is_watched)
        progress_advance();
}

void progress_poll_peers(void)
{
    if (is_watched)
        atomic_store_explicit(&signs.polled_peers, true, memory_order_relaxed);
}

void progress_begin_blocking_collective(void)
{
    if (is_watched)
        atomic_fetch_add(&signs.blocking_collectives, 1);
}

struct progress progress_take(void)
{
    return (struct progress){
        .advanced = atomic_exchange(&signs.advanced, false) || !atomic_load(&signs.watching),
        .polled_peers = atomic_exchange(&signs.polled_peers, false),
        .command = atomic_load(&signs.command),
        .blocking_collectives = atomic_load(&signs.blocking_collectives),
        .stage = atomic_load(&signs.stage),
    };
}
