#include "engine/head/runs/train_scheduler.h"

#include "engine/head/runs/train_queue.h"

#include <stdlib.h>
#include <string.h>

/* One replica's queue, and the thread that serves it. */
struct replica_queue {
    struct train_scheduler *scheduler;
    pthread_cond_t wake;
    struct train_queue waiting;
    struct thread thread;
};

struct train_scheduler {
    struct group *group;
    bool stopping;
    int count;
    struct replica_queue queues[];
};

/* Copies the logprobs of a micro-batch into its job, and returns where the next micro-batch's begin. */
static const float *store_logprobs(const struct train_choice *choice, const float *logprobs)
{
    const struct train_job *job = choice->assignment->progress->job;
    for (int i = choice->micro_batch->first; i < choice->micro_batch->first + choice->micro_batch->count; i++) {
        size_t count = datum_target_count(&job->ordered[i]);
        memcpy(job->logprobs + job->starts[job->plan.order[i]], logprobs, count * sizeof *logprobs);
        logprobs += count;
    }
    return logprobs;
}

static struct train_item item_of(const struct train_choice *choice)
{
    const struct train_job *job = choice->assignment->progress->job;
    struct train_item item = {job->run->loaded.adapter, *job->training, job->run->record.token_budget,
                              choice->shares_pass};
    item.training.datums = job->ordered + choice->micro_batch->first;
    item.training.datum_count = choice->micro_batch->count;
    return item;
}

/* Sends the chosen micro-batches to the replica as one command, and waits for the reply. */
static void compute(const struct train_queue *queue, const struct train_command *chosen, struct received_reply *out)
{
    struct train_item items[MAX_TRAIN_ITEMS];
    for (int i = 0; i < chosen->count; i++)
        items[i] = item_of(&chosen->choices[i]);
    struct command command = {
        COMMAND_TRAIN, .train = {chosen->count, items, chosen->choices->assignment->progress->job->may_overcommit}};
    struct pending_call call;
    if (!workers_begin_call(queue->group->workers, queue->replica, &command, &call, &out->reply.error))
        return;
    workers_receive(queue->group->workers, call.tag, out);
    workers_end_call(&call);
    const float *logprobs = out->reply.logprobs;
    for (int i = 0; !out->reply.failed && i < chosen->count; i++)
        logprobs = store_logprobs(&chosen->choices[i], logprobs);
}

static void *replica_thread(void *argument)
{
    struct replica_queue *queue = argument;
    pthread_mutex_t *lock = &queue->scheduler->group->engine->lock;
    pthread_mutex_lock(lock);
    while (!queue->scheduler->stopping) {
        struct train_command chosen;
        if (!train_queue_take(&queue->waiting, NULL, &chosen)) {
            pthread_cond_wait(&queue->wake, lock);
            continue;
        }
        struct received_reply received = {.reply.failed = true};
        pthread_mutex_unlock(lock);
        compute(&queue->waiting, &chosen, &received);
        received_reply_free(&received);
        pthread_mutex_lock(lock);
        train_queue_finish(&queue->waiting, &chosen, &received.reply);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

/* Returns an assignment for each replica of the job's set, with its micro-batches that are not yet computed. */
static struct assignment *assign(struct train_progress *progress, struct arena *arena, struct error *err)
{
    const struct train_job *job = progress->job;
    const struct micro_batch_plan *plan = &job->plan;
    struct assignment *assignments = arena_new(arena, (size_t)job->replica_set->count, sizeof *assignments, err);
    const struct micro_batch **lists =
        arena_new(arena, (size_t)plan->micro_batch_count, sizeof(const struct micro_batch *), err);
    if (!assignments || !lists)
        return NULL;
    for (int i = 0; i < plan->micro_batch_count; i++)
        assignments[plan->micro_batches[i].replica].count++;
    for (int i = 0; i < job->replica_set->count; i++) {
        int room = assignments[i].count;
        assignments[i] = (struct assignment){.progress = progress, .micro_batches = lists};
        lists += room;
    }
    for (int i = 0; i < plan->micro_batch_count; i++) {
        struct assignment *assignment = &assignments[plan->micro_batches[i].replica];
        if (!job->computed[i])
            assignment->micro_batches[assignment->count++] = &plan->micro_batches[i];
    }
    return assignments;
}

bool train_scheduler_compute(struct train_scheduler *scheduler, struct train_job *job, struct arena *arena,
                             struct error *err)
{
    struct train_progress progress = {job, .err = err, .finished = PTHREAD_COND_INITIALIZER};
    struct assignment *assignments = assign(&progress, arena, err);
    job->shortage = (struct memory_shortage){0};
    if (!assignments)
        return false;
    pthread_mutex_lock(&scheduler->group->engine->lock);
    for (int i = 0; i < job->replica_set->count; i++) {
        struct replica_queue *queue = &scheduler->queues[job->replica_set->replicas[i]];
        if (assignments[i].count == 0)
            continue;
        train_queue_add(&queue->waiting, &assignments[i]);
        pthread_cond_signal(&queue->wake);
    }
    while (progress.unfinished > 0)
        pthread_cond_wait(&progress.finished, &scheduler->group->engine->lock);
    pthread_mutex_unlock(&scheduler->group->engine->lock);
    return !progress.failed;
}

struct train_scheduler *train_scheduler_create(struct group *group, struct error *err)
{
    struct train_scheduler *scheduler =
        memory_new(1, sizeof *scheduler + (size_t)group->scaling.count * sizeof(struct replica_queue), err);
    if (!scheduler)
        return NULL;
    scheduler->group = group;
    while (scheduler->count < group->scaling.count) {
        struct replica_queue *queue = &scheduler->queues[scheduler->count];
        *queue = (struct replica_queue){scheduler, PTHREAD_COND_INITIALIZER};
        train_queue_init(&queue->waiting, group, scheduler->count++);
        if (!thread_start(&queue->thread, "train-sched", replica_thread, queue, err)) {
            train_scheduler_destroy(scheduler);
            return NULL;
        }
    }
    return scheduler;
}

void train_scheduler_destroy(struct train_scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (struct replica_queue *queue = scheduler->queues; queue < scheduler->queues + scheduler->count; queue++) {
        pthread_mutex_lock(&scheduler->group->engine->lock);
        scheduler->stopping = true;
        pthread_cond_signal(&queue->wake);
        pthread_mutex_unlock(&scheduler->group->engine->lock);
        thread_join(&queue->thread);
    }
    free(scheduler);
}
