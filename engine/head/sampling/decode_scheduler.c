#include "engine/head/sampling/decode_scheduler.h"

#include "engine/head/sampling/cancellation.h"
#include "engine/head/sampling/requests.h"
#include "engine/head/sampling/sample_queue.h"
#include "model/sample/decoder.h"

#include <stdlib.h>
#include <sys/param.h>

/* The limits of one command. A sample that is larger than MAX_STARTED_BYTES is the only one that its command starts. */
#define MAX_CANCELLED 256
#define MAX_STARTED DECODER_MAX_ADDED
#define MAX_STARTED_BYTES (4 * MIB)

/* One replica's samples, and the thread that serves them. Only that thread changes the list of running samples, so it
 * reads the list without the engine's lock. */
struct replica_queue {
    struct engine *engine;
    struct group *group;
    int replica;
    struct sample_queue samples;
    pthread_cond_t wake;
    struct thread thread;
};

struct decode_scheduler {
    struct engine *engine;
    int count;
    struct replica_queue queues[];
};

static bool is_active(const struct replica_queue *queue)
{
    return queue->group->scaling.replicas[queue->replica].state == REPLICA_ACTIVE;
}

void decode_scheduler_add(struct decode_scheduler *scheduler, struct pending_sample *pending)
{
    struct replica_queue *least_busy = scheduler->queues;
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++)
        if (is_active(queue) && (!is_active(least_busy) || queue->samples.tokens < least_busy->samples.tokens))
            least_busy = queue;
    if (!is_active(least_busy) || least_busy->samples.tokens > 0)
        group_want(least_busy->group, scaling_count(&least_busy->group->scaling, REPLICA_ACTIVE) + 1);
    pending->item.request.id = workers_new_handle();
    pending->item.adapter = pending->sampler ? pending->sampler->adapter : 0;
    pending->item.request.cache_key = pending->sampler ? pending->sampler->adapter : pending->tenant->handle;
    pending->item.request.tenant = pending->tenant->handle;
    struct error err;
    if (sample_queue_add(&least_busy->samples, pending, &err)) {
        pthread_cond_signal(&least_busy->wake);
        return;
    }
    if (pending->is_wanted)
        futures_fail(scheduler->engine->futures, pending->future.text, &err);
    pending_sample_destroy(pending);
}

void decode_scheduler_wake(struct decode_scheduler *scheduler)
{
    for (int i = 0; i < scheduler->count; i++)
        pthread_cond_signal(&scheduler->queues[i].wake);
}

/* Queues all the replica's samples anew, for whichever replicas are active. Running samples start again, and give the
 * same tokens, since a draw depends only on the seed and the position. */
static void requeue_samples(struct replica_queue *queue)
{
    if (queue->samples.running_count > 0)
        group_set_busy(queue->group, queue->replica, false);
    struct pending_sample_list samples = TAILQ_HEAD_INITIALIZER(samples);
    sample_queue_take_all(&queue->samples, &samples);
    for (struct pending_sample *pending = TAILQ_FIRST(&samples), *next; pending; pending = next) {
        next = TAILQ_NEXT(pending, link);
        partial_result_free(&pending->result);
        decode_scheduler_add(queue->group->decode_scheduler, pending);
    }
}

/* Waits until the replica is active and has samples, or the engine is stopping. While the replica is not active, this
 * moves its samples to the active replicas or, if there are none, asks the scaler to wake one. */
static void await_samples(struct replica_queue *queue)
{
    while (!queue->engine->stopping && !(is_active(queue) && queue->samples.tokens > 0)) {
        if (!is_active(queue) && !queue->group->no_active_replica)
            requeue_samples(queue);
        else if (queue->samples.tokens > 0)
            group_want(queue->group, 1);
        pthread_cond_wait(&queue->wake, &queue->engine->lock);
    }
}

/* Waits until the replica has work, and makes its next command, with the samples to cancel and to start in `items`.
 * Returns false if the engine is stopping. */
static bool await_command(struct replica_queue *queue, struct decode_item *items, struct command *out)
{
    struct engine *engine = queue->engine;
    pthread_mutex_lock(&engine->lock);
    await_samples(queue);
    *out = (struct command){COMMAND_DECODE, .decode = {.items = items, .clears = queue->samples.running_count == 0}};
    if (out->decode.clears)
        group_set_busy(queue->group, queue->replica, true);
    struct pending_sample *pending;
    TAILQ_FOREACH (pending, &queue->samples.running, link) {
        pending->is_starting = false;
        if (!pending->is_wanted && out->decode.count < MAX_CANCELLED)
            items[out->decode.count++] = (struct decode_item){.cancels = true, .request.id = pending->item.request.id};
    }
    size_t size = 0;
    int stages = workers_layout(queue->group->workers)->stages;
    for (int started = 0; started < MAX_STARTED && (pending = sample_queue_next(&queue->samples, stages)); started++) {
        size += pending->bytes.size;
        if (started > 0 && size > MAX_STARTED_BYTES)
            break;
        sample_queue_start(pending);
        pending->is_starting = true;
        items[out->decode.count] = pending->item;
        items[out->decode.count++].request.sampling.targets.columns = NULL; /* only the result needs them */
    }
    pthread_mutex_unlock(&engine->lock);
    return !engine->stopping;
}

/* Gives the sample's future its result, unless the sample was cancelled, and frees the sample. */
static void finish_sample(struct replica_queue *queue, struct pending_sample *pending, struct result *result)
{
    struct engine *engine = queue->engine;
    crash_counters_end(engine->crash_counters, pending->crash_key);
    pthread_mutex_lock(&engine->lock);
    bool was_wanted = pending->is_wanted;
    pending_sample_unlist(pending);
    if (was_wanted)
        activity_count_samples(pending->tenant, result, pending->submitted_at);
    pthread_mutex_unlock(&engine->lock);
    if (was_wanted)
        futures_finish_with(engine->futures, pending->future.text, result);
    partial_result_free(&pending->result);

    pthread_mutex_lock(&engine->lock);
    sample_queue_remove(pending);
    if (queue->samples.running_count == 0)
        group_set_busy(queue->group, queue->replica, false);
    pending_sample_destroy(pending);
    pthread_mutex_unlock(&engine->lock);
}

/* Returns the running sample with that id, or NULL. The search begins at `hint`, which may be NULL, since a report
 * mostly follows the order of the list. */
static struct pending_sample *find_running(const struct sample_queue *samples, struct pending_sample *hint, uint64_t id)
{
    for (int i = 0; i < samples->running_count; i++, hint = TAILQ_NEXT(hint, link)) {
        hint = hint ? hint : TAILQ_FIRST(&samples->running);
        if (hint->item.request.id == id)
            return hint;
    }
    return NULL;
}

/* Adds an output to the sample's result. A sample for whose result there is no memory fails. */
static void take_output(struct engine *engine, struct pending_sample *pending, const struct decode_report *report,
                        const struct decode_output *output)
{
    struct error err;
    if (pending->result.failed ||
        partial_result_add(&pending->result, &pending->item.request.sampling, report, output, &err))
        return;
    error_wrap(&err, "the head cannot hold the sample's result");
    pthread_mutex_lock(&engine->lock);
    pending->tenant->failures += pending->is_wanted;
    if (pending->is_wanted)
        cancellation_cancel(pending, &err);
    pthread_mutex_unlock(&engine->lock);
}

static void take_ending(struct replica_queue *queue, struct pending_sample *pending, const struct decode_ending *ending)
{
    struct result result = {RESULT_FAILED, .error = ending->error};
    struct sample_result sampled;
    if (!ending->failed && !pending->result.failed &&
        partial_result_finish(&pending->result, &pending->item.request.sampling, &pending->arena, &sampled,
                              &result.error)) {
        sampled.cached_tokens = ending->cached_tokens;
        result = (struct result){RESULT_SAMPLED, .sampled = sampled};
    }
    finish_sample(queue, pending, &result);
}

static void take_report(struct replica_queue *queue, const struct decode_report *report)
{
    struct pending_sample *pending = NULL;
    for (int i = 0; i < report->output_count; i++)
        if ((pending = find_running(&queue->samples, pending, report->outputs[i].job)))
            take_output(queue->engine, pending, report, &report->outputs[i]);
    for (int i = 0; i < report->ending_count; i++)
        if ((pending = find_running(&queue->samples, NULL, report->endings[i].job)))
            take_ending(queue, pending, &report->endings[i]);
}

/* Estimates the bytes that a sample adds to the outstanding command, or else to its reply. */
static size_t message_bytes(const struct pending_sample *pending)
{
    const struct sampling_params *sampling = &pending->item.request.sampling;
    size_t prompt_cells = (size_t)sampling->prompt_length * (size_t)(sampling->prompt_top + sampling->alternatives);
    size_t step_cells = (size_t)sampling->completion_count * (size_t)(1 + sampling->completion_top);
    return (pending->is_starting ? pending->bytes.size : 0) +
           (prompt_cells + (size_t)sampling->targets.count + step_cells) * sizeof(struct cell);
}

/* Call when there was no memory for a command or its reply, so that the head cannot know what the replica has done. The
 * sample that is the likeliest cause fails, and the others start again. */
static void recover(struct replica_queue *queue, const struct error *cause)
{
    struct pending_sample *pending, *largest = TAILQ_FIRST(&queue->samples.running);
    TAILQ_FOREACH (pending, &queue->samples.running, link)
        if (message_bytes(pending) > message_bytes(largest))
            largest = pending;
    finish_sample(queue, largest, &(struct result){RESULT_FAILED, .error = *cause});
    pthread_mutex_lock(&queue->engine->lock);
    requeue_samples(queue);
    pthread_mutex_unlock(&queue->engine->lock);
}

/* Sends one COMMAND_DECODE, and takes in the report that comes back. */
static void call_replica(struct replica_queue *queue, struct command *command)
{
    struct workers *workers = queue->group->workers;
    struct received_reply received = {.reply.failed = true};
    struct pending_call call;
    if (workers_begin_call(workers, queue->replica, command, &call, &received.reply.error)) {
        workers_receive(workers, command->tag, &received);
        workers_end_call(&call);
    }
    if (received.reply.failed)
        recover(queue, &received.reply.error);
    else
        take_report(queue, &received.reply.decoded);
    received_reply_free(&received);
}

static void *replica_thread(void *argument)
{
    struct replica_queue *queue = argument;
    struct decode_item items[MAX_CANCELLED + MAX_STARTED];
    for (struct command command; await_command(queue, items, &command);) {
        /* Some sample is running. One with SUSPECT_CRASHES or more crashes always runs alone, so the first sample
         * decides whether this command has to run in isolation. */
        const struct pending_sample *pending = TAILQ_FIRST(&queue->samples.running);
        engine_begin_computing(queue->engine, pending->crashes);
        for (; pending; pending = TAILQ_NEXT(pending, link))
            if (pending->is_starting)
                crash_counters_begin(queue->engine->crash_counters, pending->crash_key);
        call_replica(queue, &command);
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
            .wake = PTHREAD_COND_INITIALIZER,
        };
        sample_queue_init(&queue->samples);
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
        struct pending_sample_list samples = TAILQ_HEAD_INITIALIZER(samples);
        sample_queue_take_all(&queue->samples, &samples);
        for (struct pending_sample *pending = TAILQ_FIRST(&samples), *next; pending; pending = next) {
            next = TAILQ_NEXT(pending, link);
            crash_counters_end(scheduler->engine->crash_counters, pending->crash_key);
            pthread_mutex_lock(&scheduler->engine->lock); /* other groups' threads may still be running */
            pending_sample_destroy(pending);
            pthread_mutex_unlock(&scheduler->engine->lock);
        }
    }
    free(scheduler);
}
