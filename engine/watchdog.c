#include "engine/watchdog.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "collectives/collective.h"
#include "collectives/message.h"
#include "collectives/tensors.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_TICK_SECONDS 0.5
#define MIN_TICKS 20
#define WORKER_TIMEOUT_FACTOR 1.5 /* workers wait longer, so that a live head names the silent rank first */

struct host_name {
    char text[64];
};

struct watchdog {
    struct communicator *communicator;
    double timeout;
    void (*on_failure)(void *);
    void *context;
    struct host_name *hosts; /* by rank */
    int *ranks;              /* 0, 1, 2 and so on */

    /* Each rank's silence is counted in this thread's ticks and not by the clock, so that suspending and resuming
     * the whole job does not look like a failure. */
    int *silent_ticks;

    struct thread thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    bool stopping;
};

static bool sleep_one_tick(struct watchdog *watchdog, double tick)
{
    pthread_mutex_lock(&watchdog->lock);
    if (!watchdog->stopping)
        clock_wait(&watchdog->woken, &watchdog->lock, tick);
    bool stopping = watchdog->stopping;
    pthread_mutex_unlock(&watchdog->lock);
    return !stopping;
}

static void *watch(void *argument)
{
    struct watchdog *watchdog = argument;
    bool is_head = communicator_rank(watchdog->communicator) == 0;
    int first = is_head ? 1 : 0, count = is_head ? communicator_size(watchdog->communicator) - 1 : 1;
    double tick = fmin(watchdog->timeout / MIN_TICKS, MAX_TICK_SECONDS),
           limit = watchdog->timeout * (is_head ? 1 : WORKER_TIMEOUT_FACTOR);
    struct pending_send *beat = NULL;
    while (sleep_one_tick(watchdog, tick)) {
        struct error err;
        int own = communicator_rank(watchdog->communicator);
        if (!tensors_are_healthy(&err))
            world_abort("rank %d on %s: %s; ending the job", own, watchdog->hosts[own].text, err.message);
        if (!beat || message_test(beat))
            beat = message_start_send(watchdog->communicator, watchdog->ranks + first, count, 0, "", 0, &err);
        for (struct message received; message_has_arrived(watchdog->communicator, ANY_RANK, 0); message_free(&received))
            if (message_receive(watchdog->communicator, ANY_RANK, 0, &received, &err))
                watchdog->silent_ticks[received.sender] = 0;
        for (int rank = first; rank < first + count; rank++) {
            if (++watchdog->silent_ticks[rank] * tick <= limit)
                continue;
            if (is_head)
                watchdog->on_failure(watchdog->context);
            world_abort(
                "rank %d on %s has been silent for %g s: it is stopped, or the link to it is cut; ending the job", rank,
                watchdog->hosts[rank].text, limit);
        }
    }
    if (beat)
        (void)message_test(beat);
    return NULL;
}

struct watchdog *watchdog_start(struct communicator *world, double timeout, void (*on_failure)(void *), void *context,
                                struct error *err)
{
    size_t ranks = (size_t)communicator_size(world);
    struct watchdog *watchdog = memory_new(1, sizeof *watchdog, err);
    if (watchdog) {
        *watchdog = (struct watchdog){
            .timeout = timeout,
            .on_failure = on_failure,
            .context = context,
            .hosts = memory_new(ranks, sizeof *watchdog->hosts, err),
            .ranks = memory_new(ranks, sizeof *watchdog->ranks, err),
            .silent_ticks = memory_new(ranks, sizeof *watchdog->silent_ticks, err),
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .woken = PTHREAD_COND_INITIALIZER,
        };
    }
    bool ok = watchdog && watchdog->hosts && watchdog->ranks && watchdog->silent_ticks;
    for (size_t i = 0; ok && i < ranks; i++)
        watchdog->ranks[i] = (int)i;
    if (collective_agree(world, ok, err) && ok) {
        struct host_name host = {0};
        gethostname(host.text, sizeof host.text - 1);
        watchdog->communicator = communicator_split(world, 0, 0);
        collective_all_gather(watchdog->communicator, &host, sizeof host, watchdog->hosts);
        if (collective_agree(world, ranks == 1 || thread_start(&watchdog->thread, "watchdog", watch, watchdog, err),
                             err))
            return watchdog;
    }
    watchdog_stop(watchdog);
    return NULL;
}

void watchdog_stop(struct watchdog *watchdog)
{
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->stopping = true;
    pthread_cond_signal(&watchdog->woken);
    pthread_mutex_unlock(&watchdog->lock);
    thread_join(&watchdog->thread);
    communicator_destroy(watchdog->communicator);
    free(watchdog->hosts);
    free(watchdog->ranks);
    free(watchdog->silent_ticks);
    free(watchdog);
}
