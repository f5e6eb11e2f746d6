#include "engine/head/sampling/decode_scheduler.h"

#include "engine/head/sampling/requests.h"
#include "model/sample/decoder.h"

#include <stdlib.h>
#include <sys/param.h>

#define MAX_RUNNING 512             /* sample requests on one replica; the others wait on the head */
#define MAX_COMMAND_BYTES (4 * MIB) /* of the samples that a command starts; a larger sample is sent alone */

/* One replica's samples, guarded by the engine's lock, and the thread that serves them. Running samples are those
 * that have been sent to the replica. */
struct replica_queue {
    struct engine *engine;
    struct group *group;
    int replica;
    struct pending_sample_list waiting, running;
    int running_count;
    int64_t tokens; /* the sum of tokens_of over `waiting` and `running`, as a measure of the replica's work */
    pthread_cond_t wake;
    struct thread thread;
};

struct decode_scheduler {
    struct engine *engine;
    int count;
    struct replica_queue queues[];
};

static int64_t tokens_of(const struct pending_sample *pending)
{
    const struct sampling_params *sampling = &pending->item.request.sampling;
    return sampling->prompt_length + (int64_t)sampling->completion_count * sampling->max_tokens;
}

static bool is_active(const struct replica_queue *queue)
{
    return queue->group->scaling.replicas[queue->replica].state == REPLICA_ACTIVE;
}

void decode_scheduler_add(struct decode_scheduler *scheduler, struct pending_sample *pending)
{
    struct replica_queue *least_busy = scheduler->queues;
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++)
        if (is_active(queue) && (!is_active(least_busy) || queue->tokens < least_busy->tokens))
            least_busy = queue;
    if (!is_active(least_busy) || least_busy->tokens > 0)
        group_want(least_busy->group, scaling_count(&least_busy->group->scaling, REPLICA_ACTIVE) + 1);
    pending->item.request.id = workers_new_handle();
    pending->item.adapter = pending->sampler ? pending->sampler->adapter : 0;
    pending->item.request.cache_key = pending->sampler ? pending->sampler->adapter : pending->tenant->cache_key;
    least_busy->tokens += tokens_of(pending);
    TAILQ_INSERT_TAIL(&least_busy->waiting, pending, link);
    pthread_cond_signal(&least_busy->wake);
}

void decode_scheduler_wake(struct decode_scheduler *scheduler)
{
    for (int i = 0; i < scheduler->count; i++)
        pthread_cond_signal(&scheduler->queues[i].wake);
}

/* Queues all the replica's samples anew, for whichever replicas are active. Running samples start again, and
 * give the same tokens, since a draw depends only on the seed and the position. */
static void requeue_samples(struct replica_queue *queue)
{
    if (queue->running_count > 0)
        group_set_busy(queue->group, queue->replica, false);
    struct pending_sample_list samples = TAILQ_HEAD_INITIALIZER(samples);
    TAILQ_CONCAT(&samples, &queue->running, link);
    TAILQ_CONCAT(&samples, &queue->waiting, link);
    queue->running_count = 0;
    queue->tokens = 0;
    for (struct pending_sample *pending; (pending = TAILQ_FIRST(&samples));) {
        TAILQ_REMOVE(&samples, pending, link);
        partial_result_free(&pending->result);
        decode_scheduler_add(queue->group->decode_scheduler, pending);
    }
}

/* Waits until the replica is active and has samples, or the engine is stopping. While the replica is not active, this
 * moves its samples to the active replicas or, if there are none, asks the scaler to wake one. */
static void await_samples(struct replica_queue *queue)
{
    while (!queue->engine->stopping && !(is_active(queue) && queue->tokens > 0)) {
        if (!is_active(queue) && !queue->group->no_active_replica)
            requeue_samples(queue);
        else if (queue->tokens > 0)
            group_want(queue->group, 1);
        pthread_cond_wait(&queue->wake, &queue->engine->lock);
    }
}

static int sequences_of(const struct pending_sample *pending)
{
    return pending->item.request.sampling.completion_count;
}

/* Returns the next waiting sample to start, or NULL. It is the oldest sample of the tenant with the fewest running
 * sequences.
 *
 * When the replica's batch is full, a sample may still start if its tenant stays within an equal share of the batch.
 * It is then marked urgent, which puts it at the front of the decoder's queue. A sample that is suspected of crashing
 * the workers has the replica to itself. */
static struct pending_sample *choose_next(struct replica_queue *queue)
{
    struct pending_sample *pending, *best = NULL, *first = TAILQ_FIRST(&queue->running);
    int running_sequences = 0, tenants = 0;
    TAILQ_FOREACH (pending, &queue->waiting, link)
        pending->tenant->sequences = 0;
    TAILQ_FOREACH (pending, &queue->running, link)
        pending->tenant->sequences = 0;
    TAILQ_FOREACH (pending, &queue->running, link) {
        tenants += pending->tenant->sequences == 0;
        pending->tenant->sequences += sequences_of(pending);
        running_sequences += sequences_of(pending);
    }
    TAILQ_FOREACH (pending, &queue->waiting, link)
        if (!best || pending->tenant->sequences < best->tenant->sequences)
            best = pending;
    if (!best || (first && MAX(first->crashes, best->crashes) >= SUSPECT_CRASHES) ||
        queue->running_count == MAX_RUNNING)
        return NULL;
    tenants += best->tenant->sequences == 0;
    best->item.request.urgent = running_sequences + sequences_of(best) > DECODER_MAX_STEP_SEQUENCES &&
                                best->tenant->sequences + sequences_of(best) <= DECODER_MAX_STEP_SEQUENCES / tenants;
    return running_sequences < DECODER_MAX_STEP_SEQUENCES || best->item.request.urgent ? best : NULL;
}

void decode_scheduler_cancel(struct decode_scheduler *scheduler, const char *future)
{
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++) {
        struct pending_sample *pending = pending_sample_find(&queue->running, future);
        if (pending)
            pending->cancelled = true;
        pending = pending_sample_find(&queue->waiting, future);
        if (pending) {
            TAILQ_REMOVE(&queue->waiting, pending, link);
            queue->tokens -= tokens_of(pending);
            pending_sample_destroy(pending);
        }
    }
}

/* Waits until the replica has work, and fills `items` with the samples to cancel and to start. Returns how many
 * there are, which may be 0, or -1 if the engine is stopping. */
static int await_work(struct replica_queue *queue, struct decode_item *items, bool *clears)
{
    struct engine *engine = queue->engine;
    int count = 0;
    pthread_mutex_lock(&engine->lock);
    await_samples(queue);
    *clears = queue->running_count == 0;
    if (queue->running_count == 0)
        group_set_busy(queue->group, queue->replica, true);
    for (struct pending_sample *pending = TAILQ_FIRST(&queue->running); pending; pending = TAILQ_NEXT(pending, link))
        if (pending->cancelled)
            items[count++] = (struct decode_item){.cancels = true, .request.id = pending->item.request.id};
    size_t size = 0;
    for (struct pending_sample *pending; count < DECODER_MAX_ADDED && (pending = choose_next(queue)) &&
                                         (size == 0 || size + pending->bytes.size <= MAX_COMMAND_BYTES);
         queue->running_count++) {
        size += pending->bytes.size;
        TAILQ_REMOVE(&queue->waiting, pending, link);
        TAILQ_INSERT_TAIL(&queue->running, pending, link);
        items[count++] = pending->item;
        pending->is_starting = true;
    }
    pthread_mutex_unlock(&engine->lock);
    return engine->stopping ? -1 : count;
}

/* Gives the sample's future its result, and frees the sample. */
static void finish_sample(struct replica_queue *queue, struct pending_sample *pending, struct result *result)
{
    struct engine *engine = queue->engine;
    crash_counters_end(engine->crash_counters, pending->crash_key);
    futures_finish_with(engine->futures, pending->future.text, result);
    pthread_mutex_lock(&engine->lock);
    activity_count_samples(pending->tenant, result, pending->submitted_at);
    TAILQ_REMOVE(&queue->running, pending, link);
    if (--queue->running_count == 0)
        group_set_busy(queue->group, queue->replica, false);
    queue->tokens -= tokens_of(pending);
    pending_sample_destroy(pending);
    pthread_mutex_unlock(&engine->lock);
}

/* Returns the running sample with that id, or NULL. The search begins at `hint`, which may be NULL, since a report
 * mostly follows the order of the list. */
static struct pending_sample *find_running(struct replica_queue *queue, struct pending_sample *hint, uint64_t id)
{
    for (int i = 0; i < queue->running_count; i++, hint = TAILQ_NEXT(hint, link)) {
        hint = hint ? hint : TAILQ_FIRST(&queue->running);
        if (hint->item.request.id == id)
            return hint;
    }
    return NULL;
}

static void take_report(struct replica_queue *queue, const struct decode_report *report)
{
    struct pending_sample *pending = NULL;
    for (const struct decode_output *output = report->outputs; output < report->outputs + report->output_count;
         output++) {
        struct error err;
        pending = find_running(queue, pending, output->job);
        if (!pending || pending->lost ||
            partial_result_add(&pending->result, &pending->item.request.sampling, report, output, &err))
            continue;
        futures_fail(queue->engine->futures, pending->future.text, &err);
        pthread_mutex_lock(&queue->engine->lock);
        pending->cancelled = pending->lost = true;
        pthread_mutex_unlock(&queue->engine->lock);
    }
    for (const struct decode_ending *ending = report->endings; ending < report->endings + report->ending_count;
         ending++) {
        pending = find_running(queue, NULL, ending->job);
        if (!pending)
            continue;
        struct result result = {RESULT_FAILED, .error = ending->error};
        struct sample_result sampled;
        if (!ending->failed && !pending->lost &&
            partial_result_finish(&pending->result, &pending->item.request.sampling, &pending->arena, &sampled,
                                  &result.error)) {
            sampled.cached_tokens = ending->cached_tokens;
            result = (struct result){RESULT_SAMPLED, .sampled = sampled};
        }
        finish_sample(queue, pending, &result);
    }
}

/* Call when there was no memory for a command or its reply, so that the head cannot know what the replica has done. The
 * likeliest cause fails, which is the largest sample that was starting. The others start again. */
static void recover(struct replica_queue *queue, const struct error *cause)
{
    struct pending_sample *pending, *largest = TAILQ_FIRST(&queue->running);
    TAILQ_FOREACH (pending, &queue->running, link)
        if (pending->is_starting != largest->is_starting ? pending->is_starting : pending->size > largest->size)
            largest = pending;
    finish_sample(queue, largest, &(struct result){RESULT_FAILED, .error = *cause});
    pthread_mutex_lock(&queue->engine->lock);
    requeue_samples(queue);
    pthread_mutex_unlock(&queue->engine->lock);
}

/* Sends one COMMAND_DECODE, and takes in the report that comes back. Only the queue's own thread changes the `running`
 * list, so it reads that without the lock. */
static void call_replica(struct replica_queue *queue, struct decode_item *items, int count, bool clears)
{
    struct workers *workers = queue->group->workers;
    struct command command = {COMMAND_DECODE, .decode = {count, items, clears}};
    struct received_reply received = {.reply.failed = true};
    struct pending_call call;
    if (workers_begin_call(workers, queue->replica, &command, &call, &received.reply.error)) {
        workers_receive(workers, command.tag, &received);
        workers_end_call(&call);
    }
    if (received.reply.failed)
        recover(queue, &received.reply.error);
    else
        take_report(queue, &received.reply.decoded);
    for (struct pending_sample *pending = TAILQ_FIRST(&queue->running); pending; pending = TAILQ_NEXT(pending, link))
        pending->is_starting = false;
    received_reply_free(&received);
}

static void *replica_thread(void *argument)
{
    struct replica_queue *queue = argument;
    struct decode_item items[MAX_RUNNING];
    bool clears;
    for (int count; (count = await_work(queue, items, &clears)) >= 0;) {
        /* `running` is not empty. A sample with SUSPECT_CRASHES or more crashes is always alone in it (see
         * choose_next), so the first sample decides whether this command has to run in isolation. */
        engine_begin_computing(queue->engine, TAILQ_FIRST(&queue->running)->crashes);
        for (const struct pending_sample *pending = TAILQ_FIRST(&queue->running); pending;
             pending = TAILQ_NEXT(pending, link))
            if (pending->is_starting)
                crash_counters_begin(queue->engine->crash_counters, pending->crash_key);
        call_replica(queue, items, count, clears);
        engine_end_computing(queue->engine);
    }
    return NULL;
}

struct decode_scheduler *decode_scheduler_create(struct group *group, struct error *err)
{
    struct engine *engine = group->engine;
    int replicas = group->scaling.count;
    struct decode_scheduler *scheduler =
        memory_new(1, sizeof *scheduler + (size_t)replicas * sizeof(struct replica_queue), err);
    if (!scheduler)
        return NULL;
    scheduler->engine = engine;
    while (scheduler->count < replicas) {
        struct replica_queue *queue = &scheduler->queues[scheduler->count];
        *queue = (struct replica_queue){
            .engine = engine,
            .group = group,
            .replica = scheduler->count++,
            .waiting = TAILQ_HEAD_INITIALIZER(queue->waiting),
            .running = TAILQ_HEAD_INITIALIZER(queue->running),
            .wake = PTHREAD_COND_INITIALIZER,
        };
        if (!thread_start(&queue->thread, "decode-sched", replica_thread, queue, err)) {
            engine->stopping = true;
            decode_scheduler_destroy(scheduler);
            return NULL;
        }
    }
    return scheduler;
}

void decode_scheduler_destroy(struct decode_scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++) {
        pthread_mutex_lock(&scheduler->engine->lock);
        pthread_cond_signal(&queue->wake);
        pthread_mutex_unlock(&scheduler->engine->lock);
        thread_join(&queue->thread);
    }
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++) {
        TAILQ_CONCAT(&queue->waiting, &queue->running, link);
        for (struct pending_sample *pending = TAILQ_FIRST(&queue->waiting), *next; pending; pending = next) {
            next = TAILQ_NEXT(pending, link);
            crash_counters_end(scheduler->engine->crash_counters, pending->crash_key);
            pending_sample_destroy(pending);
        }
    }
    free(scheduler);
}
