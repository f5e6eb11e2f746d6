#include "engine/head/sampling/feeders.h"

#include "base/text.h"
#include "engine/head/sampling/orders.h"
#include "model/sample/decoder.h"

#include <stdlib.h>
#include <sys/param.h>

#define MOST_ORDERS_AT_WORK 512 /* on one replica; the rest wait here */
#define FULL DECODER_STEP_SEQUENCES

/* Under the engine's lock. */
struct feeder {
    struct engine *engine;
    struct group *group;
    int replica;
    struct order_list waiting, at_work;
    int at_work_count;
    int64_t load; /* tokens that its orders may still need */
    pthread_cond_t woken;
    struct thread thread;
};

struct feeders {
    struct engine *engine;
    int count;
    struct feeder each[];
};

static int64_t load_of(const struct order *order)
{
    const struct sampling_params *sampling = &order->decode.job.sampling;
    return sampling->prompt_length + (int64_t)sampling->sample_count * sampling->max_tokens;
}

static bool is_active(const struct feeder *feeder)
{
    return feeder->group->scaling.replicas[feeder->replica].state == REPLICA_ACTIVE;
}

void feeders_add(struct feeders *feeders, struct order *order)
{
    struct feeder *least = feeders->each;
    for (struct feeder *feeder = feeders->each; feeder < feeders->each + feeders->count; feeder++)
        if (is_active(feeder) && (!is_active(least) || feeder->load < least->load))
            least = feeder;
    if (!is_active(least) || least->load > 0)
        group_want(least->group, scaling_count(&least->group->scaling, REPLICA_ACTIVE) + 1);
    order->decode.job.id = workers_new_handle();
    order->decode.adapter = order->sampler ? order->sampler->adapter : 0;
    order->decode.job.cache_key = order->sampler ? order->sampler->adapter : order->tenant->cache_key;
    least->load += load_of(order);
    TAILQ_INSERT_TAIL(&least->waiting, order, link);
    pthread_cond_signal(&least->woken);
}

void feeders_reconsider(struct feeders *feeders)
{
    for (int i = 0; i < feeders->count; i++)
        pthread_cond_signal(&feeders->each[i].woken);
}

/* Orders that were at work start over on their new replica, and come out the same. */
static void hand_over(struct feeder *feeder)
{
    if (feeder->at_work_count > 0)
        group_set_busy(feeder->group, feeder->replica, false);
    TAILQ_CONCAT(&feeder->at_work, &feeder->waiting, link);
    for (struct order *order; (order = TAILQ_FIRST(&feeder->at_work));) {
        TAILQ_REMOVE(&feeder->at_work, order, link);
        feeders_add(feeder->group->feeders, order);
    }
    feeder->at_work_count = 0;
    feeder->load = 0;
}

static bool has_work(struct feeder *feeder)
{
    if (!is_active(feeder) && !feeder->group->emptying)
        hand_over(feeder);
    else if (!is_active(feeder) && feeder->load > 0)
        group_want(feeder->group, 1);
    return is_active(feeder) && feeder->load > 0;
}

static int sequences_of(const struct order *order)
{
    return order->decode.job.sampling.sample_count;
}

/* The next order to go to work, or NULL: the oldest of the tenant that has least there. When the replica is full, one
 * may still join, and go first, if its tenant stays within an equal share. One that is suspected of killing the workers
 * has the replica to itself. */
static struct order *choose_order(struct feeder *feeder)
{
    struct order *order, *best = NULL, *first = TAILQ_FIRST(&feeder->at_work);
    int total = 0, tenants = 1;
    TAILQ_FOREACH (order, &feeder->waiting, link)
        order->tenant->sequences = 0;
    TAILQ_FOREACH (order, &feeder->at_work, link)
        order->tenant->sequences = 0;
    TAILQ_FOREACH (order, &feeder->at_work, link) {
        tenants += order->tenant->sequences == 0;
        order->tenant->sequences += sequences_of(order);
        total += sequences_of(order);
    }
    TAILQ_FOREACH (order, &feeder->waiting, link)
        if (!best || order->tenant->sequences < best->tenant->sequences)
            best = order;
    if (!best || (first && MAX(first->crashes, best->crashes) >= SUSPECT_CRASHES) ||
        feeder->at_work_count == MOST_ORDERS_AT_WORK)
        return NULL;
    best->decode.job.urgent =
        total + sequences_of(best) > FULL && best->tenant->sequences + sequences_of(best) <= FULL / tenants;
    return total < FULL || best->decode.job.urgent ? best : NULL;
}

void feeders_cancel(struct feeders *feeders, const struct tenant *tenant, const char *future)
{
    for (struct feeder *feeder = feeders->each; feeder < feeders->each + feeders->count; feeder++) {
        struct order *order;
        TAILQ_FOREACH (order, &feeder->at_work, link)
            order->cancelled = order->cancelled || (order->tenant == tenant && text_equal(order->future.text, future));
        TAILQ_FOREACH (order, &feeder->waiting, link)
            if (order->tenant == tenant && text_equal(order->future.text, future))
                break;
        if (order) {
            TAILQ_REMOVE(&feeder->waiting, order, link);
            feeder->load -= load_of(order);
            order_destroy(order);
        }
    }
}

/* Waits for something to do, and lists the orders that now go to work. Returns how many, or -1 to stop. */
static int take_orders(struct feeder *feeder, struct decode_order *orders)
{
    struct engine *engine = feeder->engine;
    int count = 0;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping && !has_work(feeder))
        pthread_cond_wait(&feeder->woken, &engine->lock);
    if (feeder->at_work_count == 0)
        group_set_busy(feeder->group, feeder->replica, true);
    for (struct order *order = TAILQ_FIRST(&feeder->at_work); order; order = TAILQ_NEXT(order, link))
        if (order->cancelled)
            orders[count++] = (struct decode_order){.cancels = true, .job.id = order->decode.job.id};
    for (struct order *order; (order = choose_order(feeder)); feeder->at_work_count++) {
        TAILQ_REMOVE(&feeder->waiting, order, link);
        TAILQ_INSERT_TAIL(&feeder->at_work, order, link);
        orders[count++] = order->decode;
        order->fresh = true;
    }
    pthread_mutex_unlock(&engine->lock);
    return engine->stopping ? -1 : count;
}

/* Only the feeder's own thread changes `at_work`, so it may read that without the lock. */
static void finish_order(struct feeder *feeder, struct order *order, struct result *result)
{
    struct engine *engine = feeder->engine;
    marks_clear(engine->marks, order->key);
    futures_finish_with(engine->futures, order->future.text, result);
    pthread_mutex_lock(&engine->lock);
    activity_count_samples(order->tenant, result, order->placed_at);
    TAILQ_REMOVE(&feeder->at_work, order, link);
    if (--feeder->at_work_count == 0)
        group_set_busy(feeder->group, feeder->replica, false);
    feeder->load -= load_of(order);
    order_destroy(order);
    pthread_mutex_unlock(&engine->lock);
}

static void run_slice(struct feeder *feeder, struct decode_order *orders, int count)
{
    struct workers *workers = feeder->group->workers;
    struct command command = {COMMAND_DECODE, .decode = {count, orders}};
    struct result failure = {.kind = RESULT_FAILED};
    struct received received = {0};
    struct call call;
    bool sent = workers_begin_call(workers, feeder->replica, &command, &call, &failure.error);
    if (sent) {
        workers_receive(workers, command.ticket, &received);
        workers_end_call(&call);
    }
    for (struct order *order = TAILQ_FIRST(&feeder->at_work), *next; order; order = next) {
        next = TAILQ_NEXT(order, link);
        struct result *result = !sent && order->fresh ? &failure : NULL;
        order->fresh = false;
        for (int i = 0; i < received.reply.outcome_count; i++)
            if (received.reply.outcomes[i].id == order->decode.job.id)
                result = &received.reply.outcomes[i].result;
        if (result)
            finish_order(feeder, order, result);
    }
    received_free(&received);
}

static void *feed(void *argument)
{
    struct feeder *feeder = argument;
    struct decode_order orders[MOST_ORDERS_AT_WORK];
    for (int count; (count = take_orders(feeder, orders)) >= 0;) {
        engine_begin_computing(feeder->engine, TAILQ_FIRST(&feeder->at_work)->crashes);
        for (const struct order *order = TAILQ_FIRST(&feeder->at_work); order; order = TAILQ_NEXT(order, link))
            if (order->fresh)
                marks_set(feeder->engine->marks, order->key);
        run_slice(feeder, orders, count);
        engine_end_computing(feeder->engine);
    }
    return NULL;
}

struct feeders *feeders_create(struct group *group, struct error *err)
{
    struct engine *engine = group->engine;
    int replicas = group->scaling.count;
    struct feeders *feeders = memory_new(1, sizeof *feeders + (size_t)replicas * sizeof(struct feeder), err);
    if (!feeders)
        return NULL;
    feeders->engine = engine;
    while (feeders->count < replicas) {
        struct feeder *feeder = &feeders->each[feeders->count];
        *feeder = (struct feeder){
            .engine = engine,
            .group = group,
            .replica = feeders->count++,
            .waiting = TAILQ_HEAD_INITIALIZER(feeder->waiting),
            .at_work = TAILQ_HEAD_INITIALIZER(feeder->at_work),
            .woken = PTHREAD_COND_INITIALIZER,
        };
        if (!thread_start(&feeder->thread, "feeder", feed, feeder, err)) {
            engine->stopping = true;
            feeders_destroy(feeders);
            return NULL;
        }
    }
    return feeders;
}

void feeders_destroy(struct feeders *feeders)
{
    if (!feeders)
        return;
    for (struct feeder *feeder = feeders->each; feeder < feeders->each + feeders->count; feeder++) {
        pthread_mutex_lock(&feeders->engine->lock);
        pthread_cond_signal(&feeder->woken);
        pthread_mutex_unlock(&feeders->engine->lock);
        thread_join(&feeder->thread);
    }
    for (struct feeder *feeder = feeders->each; feeder < feeders->each + feeders->count; feeder++) {
        TAILQ_CONCAT(&feeder->waiting, &feeder->at_work, link);
        for (struct order *order = TAILQ_FIRST(&feeder->waiting), *next; order; order = next) {
            next = TAILQ_NEXT(order, link);
            marks_clear(feeders->engine->marks, order->key);
            order_destroy(order);
        }
    }
    free(feeders);
}
