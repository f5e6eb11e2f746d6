#include "engine/head/futures.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/table.h"
#include "base/text.h"
#include "base/thread.h"

#include <inttypes.h>
#include <stdlib.h>

#define ENTRY_PREFIX "entry-"
#define KEEP_READ_SECONDS 180
#define KEEP_UNREAD_SECONDS 1800 /* a journal entry's result can still be read from the journal after that */

#define KEEP_READ_COUNT 256 /* a result is dropped early once this many later ones of its run have been read */

/* Counts the results that have been read of one run. All samples share the counter whose run is empty. */
struct read_counter {
    char run[ID_SIZE];
    uint64_t reads;
    int futures;
};

struct future {
    struct future_id id;
    const struct tenant *tenant;
    struct read_counter *counter;
    uint64_t read_number; /* the counter's `reads` when this one was last read */
    bool polled, finished, read;
    double expires;
    struct buffer result;
    LIST_HEAD(, future_waiter) waiters;
};

struct futures {
    pthread_mutex_t lock;
    struct table by_id, counters;
    TAILQ_HEAD(, future_waiter) waiters;
    struct buffer delivered; /* entry numbers, for futures_take_delivered */
    bool wakes_at_once;      /* set by futures_release_waiters */
    bool timer_stopping;
    pthread_cond_t timer_wake;
    struct thread timer;
};

struct future_id future_of_entry(int64_t entry)
{
    struct future_id id;
    text_format(id.text, sizeof id.text, ENTRY_PREFIX "%" PRId64, entry);
    return id;
}

int64_t future_entry_number(const char *id)
{
    int64_t entry = text_starts_with(id, ENTRY_PREFIX) ? strtoll(id + strlen(ENTRY_PREFIX), NULL, 10) : 0;
    return entry > 0 && text_equal(future_of_entry(entry).text, id) ? entry : 0;
}

static void wake(struct futures *futures, struct future_waiter *waiter)
{
    TAILQ_REMOVE(&futures->waiters, waiter, link);
    LIST_REMOVE(waiter, by_future);
    waiter->wake(waiter);
}

static void remove_future(struct futures *futures, struct future *future)
{
    table_remove(&futures->by_id, future->id.text);
    if (future->counter && --future->counter->futures == 0) {
        table_remove(&futures->counters, future->counter->run);
        free(future->counter);
    }
    buffer_free(&future->result);
    free(future);
}

/* Wakes the waiters whose time is up, and removes the finished futures that have expired. */
static void expire(struct futures *futures, double now)
{
    for (struct future_waiter *waiter = TAILQ_FIRST(&futures->waiters), *next; waiter; waiter = next) {
        next = TAILQ_NEXT(waiter, link);
        if (waiter->deadline <= now)
            wake(futures, waiter);
    }
    struct future *future;
    table_foreach (future, &futures->by_id) {
        if (!future->finished || (future->expires > now &&
                                  !(future->read && future->counter->reads - future->read_number > KEEP_READ_COUNT)))
            continue;
        int64_t entry = future_entry_number(future->id.text);
        struct error ignored; /* the result then stays in the journal until its run ends */
        if (entry && future->read)
            (void)buffer_append(&futures->delivered, &entry, sizeof entry, &ignored);
        remove_future(futures, future);
    }
}

static void *timer_thread(void *argument)
{
    struct futures *futures = argument;
    pthread_mutex_lock(&futures->lock);
    for (; !futures->timer_stopping; clock_wait(&futures->timer_wake, &futures->lock, 1))
        expire(futures, clock_now());
    pthread_mutex_unlock(&futures->lock);
    return NULL;
}

struct futures *futures_create(struct error *err)
{
    struct futures *futures = memory_new(1, sizeof *futures, err);
    if (!futures)
        return NULL;
    pthread_mutex_init(&futures->lock, NULL);
    pthread_cond_init(&futures->timer_wake, NULL);
    TAILQ_INIT(&futures->waiters);
    if (thread_start(&futures->timer, "futures", timer_thread, futures, err))
        return futures;
    free(futures);
    return NULL;
}

void futures_destroy(struct futures *futures)
{
    if (!futures)
        return;
    pthread_mutex_lock(&futures->lock);
    futures->timer_stopping = true;
    pthread_cond_signal(&futures->timer_wake);
    pthread_mutex_unlock(&futures->lock);
    thread_join(&futures->timer);
    struct future *future;
    table_foreach (future, &futures->by_id)
        remove_future(futures, future);
    table_free(&futures->by_id);
    table_free(&futures->counters);
    buffer_free(&futures->delivered);
    free(futures);
}

static struct read_counter *find_counter(struct futures *futures, const char *run, struct error *err)
{
    struct read_counter *counter = table_get(&futures->counters, run);
    if (counter || !(counter = memory_new(1, sizeof *counter, err)))
        return counter;
    text_copy(counter->run, sizeof counter->run, run);
    if (table_add(&futures->counters, counter->run, counter, err))
        return counter;
    free(counter);
    return NULL;
}

static bool add_future(struct futures *futures, const char *id, const struct tenant *tenant, const char *run,
                       struct error *err)
{
    struct future *future = memory_new(1, sizeof *future, err);
    if (!future)
        return false;
    *future = (struct future){.tenant = tenant, .counter = find_counter(futures, run, err)};
    text_copy(future->id.text, sizeof future->id.text, id);
    if (future->counter)
        future->counter->futures++;
    if (future->counter && table_add(&futures->by_id, future->id.text, future, err))
        return true;
    remove_future(futures, future);
    return false;
}

bool futures_add(struct futures *futures, const char *id, const struct tenant *tenant, const char *run, bool *added,
                 struct error *err)
{
    pthread_mutex_lock(&futures->lock);
    *added = !table_get(&futures->by_id, id);
    bool ok = !*added || add_future(futures, id, tenant, run, err);
    pthread_mutex_unlock(&futures->lock);
    return ok;
}

/* An empty result means that encoding it ran out of memory. The future is then forgotten, and the client gets the
 * result from the journal or sends its request again. */
void futures_finish(struct futures *futures, const char *id, struct buffer *result)
{
    pthread_mutex_lock(&futures->lock);
    struct future *future = table_get(&futures->by_id, id);
    if (future && !future->finished) {
        future->finished = true;
        future->expires = clock_now() + KEEP_UNREAD_SECONDS;
        future->result = *result;
        *result = (struct buffer){0};
        while (!LIST_EMPTY(&future->waiters))
            wake(futures, LIST_FIRST(&future->waiters));
        if (future->result.size == 0)
            remove_future(futures, future);
    }
    pthread_mutex_unlock(&futures->lock);
    buffer_free(result);
}

void futures_finish_with(struct futures *futures, const char *id, struct result *result)
{
    struct buffer bytes = {0};
    struct error err;
    struct codec writer = codec_writer(&bytes, &err);
    if (!result_codec(&writer, result)) {
        log_error("the result of %s is lost: %s", id, err.message);
        buffer_free(&bytes);
    }
    futures_finish(futures, id, &bytes);
}

void futures_fail(struct futures *futures, const char *id, const struct error *error)
{
    futures_finish_with(futures, id, &(struct result){RESULT_FAILED, .error = *error});
}

bool futures_poll(struct futures *futures, const char *id, const struct tenant *tenant, struct future_status *status,
                  struct buffer *result, struct error *err)
{
    pthread_mutex_lock(&futures->lock);
    struct future *future = table_get(&futures->by_id, id);
    future = future && future->tenant == tenant ? future : NULL;
    text_copy(status->run, sizeof status->run, future ? future->counter->run : "");
    status->is_first_poll = future && status->run[0] && !future->polled;
    if (future)
        future->polled = true;
    status->state = !future ? FUTURE_UNKNOWN : future->finished ? FUTURE_FINISHED : FUTURE_PENDING;
    bool ok = status->state != FUTURE_FINISHED || buffer_append(result, future->result.data, future->result.size, err);
    if (ok && status->state == FUTURE_FINISHED) {
        future->read = true;
        future->read_number = ++future->counter->reads;
        future->expires = clock_now() + KEEP_READ_SECONDS;
    }
    pthread_mutex_unlock(&futures->lock);
    return ok;
}

bool futures_is_pending_sample(struct futures *futures, const char *id, const struct tenant *tenant)
{
    pthread_mutex_lock(&futures->lock);
    const struct future *future = table_get(&futures->by_id, id);
    bool pending = future && future->tenant == tenant && !future->finished && !future->counter->run[0];
    pthread_mutex_unlock(&futures->lock);
    return pending;
}

void futures_await(struct futures *futures, const char *id, double seconds, struct future_waiter *waiter)
{
    pthread_mutex_lock(&futures->lock);
    struct future *future = table_get(&futures->by_id, id);
    if (!future || future->finished || futures->wakes_at_once) {
        waiter->wake(waiter);
    } else {
        waiter->deadline = clock_now() + seconds;
        TAILQ_INSERT_TAIL(&futures->waiters, waiter, link);
        LIST_INSERT_HEAD(&future->waiters, waiter, by_future);
    }
    pthread_mutex_unlock(&futures->lock);
}

void futures_release_waiters(struct futures *futures)
{
    pthread_mutex_lock(&futures->lock);
    futures->wakes_at_once = true;
    while (!TAILQ_EMPTY(&futures->waiters))
        wake(futures, TAILQ_FIRST(&futures->waiters));
    pthread_mutex_unlock(&futures->lock);
}

struct buffer futures_take_delivered(struct futures *futures)
{
    pthread_mutex_lock(&futures->lock);
    struct buffer delivered = futures->delivered;
    futures->delivered = (struct buffer){0};
    pthread_mutex_unlock(&futures->lock);
    return delivered;
}
