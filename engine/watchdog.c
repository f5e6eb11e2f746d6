#include "engine/watchdog.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/thread.h"
#include "collectives/collective.h"
#include "collectives/message.h"
#include "collectives/tensors.h"
#include "engine/stalls.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_TICK_SECONDS 0.5
#define MIN_TICKS 20
#define MAX_NAMED_RANKS 8
#define WORKER_TIMEOUT_FACTOR 1.5 /* workers wait longer, so that a live head names the silent rank first */

struct host_name {
    char text[64];
};

struct watchdog {
    struct communicator *communicator;
    struct watchdog_options options;
    int rank, rank_count;
    double tick;             /* seconds between heartbeats */
    struct host_name *hosts; /* by rank */
    int *ranks;              /* 0, 1, 2 and so on */

    /* Both are by rank. Time is counted in this thread's ticks and not by the clock, so that suspending and resuming
     * the whole job does not look like a failure. */
    int *silent_ticks;
    struct stall *stalls;

    struct progress beat; /* the heartbeat that is being sent */
    struct pending_send *sending;

    struct thread thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    bool stopping;
};

static bool sleep_one_tick(struct watchdog *watchdog)
{
    pthread_mutex_lock(&watchdog->lock);
    if (!watchdog->stopping)
        clock_wait(&watchdog->woken, &watchdog->lock, watchdog->tick);
    bool stopping = watchdog->stopping;
    pthread_mutex_unlock(&watchdog->lock);
    return !stopping;
}

/* The head exchanges heartbeats with every worker, and a worker with the head. These give the range of those ranks. */

static int first_partner(const struct watchdog *watchdog)
{
    return watchdog->rank == 0 ? 1 : 0;
}

static int partner_count(const struct watchdog *watchdog)
{
    return watchdog->rank == 0 ? watchdog->rank_count - 1 : 1;
}

static void exchange_heartbeats(struct watchdog *watchdog)
{
    struct error ignored; /* the next tick tries again */
    if (!watchdog->sending || message_test(watchdog->sending)) {
        if (watchdog->rank > 0) {
            watchdog->beat = progress_take();
            watchdog->beat.polled_peers = watchdog->beat.polled_peers || tensors_device_is_waiting();
        }
        watchdog->sending =
            message_start_send(watchdog->communicator, watchdog->ranks + first_partner(watchdog),
                               partner_count(watchdog), 0, &watchdog->beat, sizeof watchdog->beat, &ignored);
    }
    while (message_has_arrived(watchdog->communicator, ANY_RANK, 0)) {
        struct progress progress;
        int sender = message_receive_struct(watchdog->communicator, ANY_RANK, 0, &progress, sizeof progress);
        watchdog->silent_ticks[sender] = 0;
        stalls_record(&watchdog->stalls[sender], &progress);
    }
}

static void check_silence(struct watchdog *watchdog)
{
    double limit = watchdog->options.silence_timeout * (watchdog->rank == 0 ? 1 : WORKER_TIMEOUT_FACTOR);
    for (int rank = first_partner(watchdog); rank < first_partner(watchdog) + partner_count(watchdog); rank++) {
        if (++watchdog->silent_ticks[rank] * watchdog->tick <= limit)
            continue;
        if (watchdog->rank == 0)
            watchdog->options.on_failure(watchdog->options.context);
        world_abort("rank %d on %s has been silent for %g s: it is stopped, or the link to it is cut; ending the job",
                    rank, watchdog->hosts[rank].text, limit);
    }
}

static void check_progress(struct watchdog *watchdog)
{
    double limit = watchdog->options.progress_timeout;
    struct progress own = progress_take(); /* in a job of one rank, the worker is a thread of the head */
    stalls_record(&watchdog->stalls[0], &own);
    if (!stalls_tick(watchdog->stalls, watchdog->rank_count, limit / watchdog->tick))
        return;
    char names[768] = "";
    int suspects = 0;
    for (int rank = 0; rank < watchdog->rank_count; rank++)
        if (watchdog->stalls[rank].suspect && suspects++ < MAX_NAMED_RANKS)
            text_append(names, sizeof names, "%srank %d on %s", names[0] ? ", " : "", rank, watchdog->hosts[rank].text);
    if (suspects > MAX_NAMED_RANKS)
        text_append(names, sizeof names, " and %d more", suspects - MAX_NAMED_RANKS);
    watchdog->options.on_failure(watchdog->options.context);
    world_abort("%s %s made no progress for %g s (--progress-timeout): a thread, kernel or collective hangs; ending "
                "the job",
                names, suspects == 1 ? "has" : "have", limit);
}

static void *watch(void *argument)
{
    struct watchdog *watchdog = argument;
    while (sleep_one_tick(watchdog)) {
        struct error err;
        if (!tensors_are_healthy(&err))
            world_abort("rank %d on %s: %s; ending the job", watchdog->rank, watchdog->hosts[watchdog->rank].text,
                        err.message);
        exchange_heartbeats(watchdog);
        check_silence(watchdog);
        if (watchdog->rank == 0)
            check_progress(watchdog);
    }
    if (watchdog->sending)
        (void)message_test(watchdog->sending);
    return NULL;
}

struct watchdog *watchdog_start(struct communicator *world, const struct watchdog_options *options, struct error *err)
{
    size_t ranks = (size_t)communicator_size(world);
    struct watchdog *watchdog = memory_new(1, sizeof *watchdog, err);
    if (watchdog) {
        *watchdog = (struct watchdog){
            .options = *options,
            .rank = communicator_rank(world),
            .rank_count = communicator_size(world),
            .tick = fmin(fmin(options->silence_timeout, options->progress_timeout) / MIN_TICKS, MAX_TICK_SECONDS),
            .stalls = memory_new(ranks, sizeof *watchdog->stalls, err),
            .hosts = memory_new(ranks, sizeof *watchdog->hosts, err),
            .ranks = memory_new(ranks, sizeof *watchdog->ranks, err),
            .silent_ticks = memory_new(ranks, sizeof *watchdog->silent_ticks, err),
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .woken = PTHREAD_COND_INITIALIZER,
        };
    }
    bool ok = watchdog && watchdog->hosts && watchdog->ranks && watchdog->silent_ticks && watchdog->stalls;
    for (size_t i = 0; ok && i < ranks; i++)
        watchdog->ranks[i] = (int)i;
    if (collective_agree(world, ok, err) && ok) {
        struct host_name host = {0};
        gethostname(host.text, sizeof host.text - 1);
        watchdog->communicator = communicator_split(world, 0, 0);
        collective_all_gather(watchdog->communicator, &host, sizeof host, watchdog->hosts);
        if (collective_agree(world, thread_start(&watchdog->thread, "watchdog", watch, watchdog, err), err))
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
    free(watchdog->stalls);
    free(watchdog);
}
