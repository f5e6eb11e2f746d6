#include "engine/head/runs/train_scheduler.h"

#include <stdlib.h>
#include <string.h>

#define MAX_MICRO_BATCHES_PER_PASS 64

/* What the thread that waits for a job shares with the replicas' threads. */
struct progress {
    struct train_job *job;
    int unfinished; /* how many of the job's assignments are still queued or being computed */
    bool failed;
    struct error *err;
    pthread_cond_t finished;
};

/* One replica's part of a job: the micro-batches that the plan gives it, which it computes in the plan's order. */
struct assignment {
    TAILQ_ENTRY(assignment) link;
    struct progress *progress;
    const struct micro_batch *micro_batch; /* the next one to compute */
};

/* One replica's queue, guarded by the engine's lock, and the thread that serves it. */
struct replica_queue {
    struct train_scheduler *scheduler;
    int replica;
    TAILQ_HEAD(, assignment) assignments;
    pthread_cond_t wake;
    struct thread thread;
};

struct train_scheduler {
    struct group *group;
    bool stopping;
    int count;
    struct replica_queue queues[];
};

static struct tenant *tenant_of(const struct assignment *assignment)
{
    return assignment->progress->job->run->session->tenant;
}

/* The sums over the micro-batches of a pass. */
struct pass_size {
    int64_t rows;
    size_t targets;
};

/* Returns whether `other` can join a pass that began with `first` and has that size so far. */
static bool can_share_pass(const struct assignment *first, const struct assignment *other, struct pass_size size)
{
    const struct train_job *job = first->progress->job;
    return other->micro_batch->rows <= other->progress->job->run->record.token_budget &&
           size.rows + other->micro_batch->rows <= job->run->record.token_budget &&
           size.targets + other->micro_batch->targets <= MAX_PASS_TARGETS &&
           other->progress->job->training->forward_only == job->training->forward_only &&
           other->progress->job->may_overcommit == job->may_overcommit;
}

/* Takes the assignments for the next pass off the queue, and returns how many. The tenant that has waited longest
 * goes first. */
static int choose_pass(struct replica_queue *queue, struct assignment **chosen)
{
    struct engine *engine = queue->scheduler->group->engine;
    int count = 0;
    for (struct pass_size size = {0}; count < MAX_MICRO_BATCHES_PER_PASS; count++) {
        struct assignment *candidate, *best = NULL;
        TAILQ_FOREACH (candidate, &queue->assignments, link)
            if ((count == 0 || can_share_pass(chosen[0], candidate, size)) &&
                (!best || tenant_of(candidate)->last_scheduled < tenant_of(best)->last_scheduled))
                best = candidate;
        if (!best)
            break;
        TAILQ_REMOVE(&queue->assignments, best, link);
        tenant_of(best)->last_scheduled = ++engine->scheduled_count;
        chosen[count] = best;
        size.rows += best->micro_batch->rows;
        size.targets += best->micro_batch->targets;
    }
    return count;
}

/* Copies the logprobs of the assignment's micro-batch into its job, and returns where the next micro-batch's begin. */
static const float *store_logprobs(const struct assignment *assignment, const float *logprobs)
{
    const struct train_job *job = assignment->progress->job;
    for (int i = assignment->micro_batch->first; i < assignment->micro_batch->first + assignment->micro_batch->count;
         i++) {
        size_t count = datum_target_count(&job->ordered[i]);
        memcpy(job->logprobs + job->starts[job->plan.order[i]], logprobs, count * sizeof *logprobs);
        logprobs += count;
    }
    return logprobs;
}

/* Sends the chosen micro-batches to the replica as one command, and waits for the reply. */
static bool compute_pass(const struct replica_queue *queue, struct assignment *const *chosen, int count,
                         struct memory_shortage *shortage, struct error *err)
{
    const struct group *group = queue->scheduler->group;
    struct train_item items[MAX_MICRO_BATCHES_PER_PASS];
    for (int i = 0; i < count; i++) {
        const struct train_job *job = chosen[i]->progress->job;
        items[i] = (struct train_item){job->run->loaded.adapter, *job->training, job->run->record.token_budget, i > 0};
        items[i].training.datums = job->ordered + chosen[i]->micro_batch->first;
        items[i].training.datum_count = chosen[i]->micro_batch->count;
    }
    struct command command = {COMMAND_TRAIN, .train = {count, items, chosen[0]->progress->job->may_overcommit}};
    struct pending_call call;
    if (group->engine->stopping)
        return fail(err, ERROR_SERVER, "the server is stopping");
    if (!workers_begin_call(group->workers, queue->replica, &command, &call, err))
        return false;
    struct received_reply received;
    workers_receive(group->workers, call.tag, &received);
    workers_end_call(&call);
    bool ok = !received.reply.failed;
    const float *logprobs = received.reply.logprobs;
    for (int i = 0; ok && i < count; i++)
        logprobs = store_logprobs(chosen[i], logprobs);
    *err = received.reply.error;
    *shortage = received.reply.shortage;
    received_reply_free(&received);
    return ok;
}

/* Returns the first micro-batch from `micro_batch` on that is planned for that replica of the set and not yet
 * computed, or NULL. */
static const struct micro_batch *find_micro_batch(const struct train_job *job, const struct micro_batch *micro_batch,
                                                  int set_index)
{
    const struct micro_batch *first = job->plan.micro_batches, *end = first + job->plan.micro_batch_count;
    while (micro_batch < end && (micro_batch->replica != set_index || job->computed[micro_batch - first]))
        micro_batch++;
    return micro_batch < end ? micro_batch : NULL;
}

/* After a pass, puts the assignment at the back of the queue if it has more to compute. Otherwise the assignment is
 * finished, and the last one of a job wakes the waiting run. */
static void finish_micro_batch(struct replica_queue *queue, struct assignment *assignment, const struct error *failure,
                               struct memory_shortage shortage)
{
    struct progress *progress = assignment->progress;
    if (failure && !progress->failed) {
        progress->failed = true;
        *progress->err = *failure;
        progress->job->shortage = shortage;
    }
    progress->job->computed[assignment->micro_batch - progress->job->plan.micro_batches] = !failure;
    assignment->micro_batch =
        find_micro_batch(progress->job, assignment->micro_batch + 1, assignment->micro_batch->replica);
    if (assignment->micro_batch && !progress->failed) {
        TAILQ_INSERT_TAIL(&queue->assignments, assignment, link);
        return;
    }
    group_set_busy(queue->scheduler->group, queue->replica, false);
    if (--progress->unfinished == 0)
        pthread_cond_signal(&progress->finished);
}

static void *replica_thread(void *argument)
{
    struct replica_queue *queue = argument;
    pthread_mutex_t *lock = &queue->scheduler->group->engine->lock;
    pthread_mutex_lock(lock);
    while (!queue->scheduler->stopping) {
        struct assignment *chosen[MAX_MICRO_BATCHES_PER_PASS];
        int count = choose_pass(queue, chosen);
        if (count == 0) {
            pthread_cond_wait(&queue->wake, lock);
            continue;
        }
        struct error err;
        struct memory_shortage shortage = {0};
        pthread_mutex_unlock(lock);
        bool ok = compute_pass(queue, chosen, count, &shortage, &err);
        pthread_mutex_lock(lock);
        for (int i = 0; i < count; i++)
            finish_micro_batch(queue, chosen[i], ok ? NULL : &err, shortage);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

bool train_scheduler_compute(struct train_scheduler *scheduler, struct train_job *job, struct arena *arena,
                             struct error *err)
{
    struct progress progress = {job, .err = err, .finished = PTHREAD_COND_INITIALIZER};
    struct assignment *assignments = arena_new(arena, (size_t)job->replica_set->count, sizeof *assignments, err);
    job->shortage = (struct memory_shortage){0};
    if (!assignments)
        return false;
    pthread_mutex_lock(&scheduler->group->engine->lock);
    for (int i = 0; i < job->replica_set->count; i++) {
        struct replica_queue *queue = &scheduler->queues[job->replica_set->replicas[i]];
        assignments[i] = (struct assignment){.progress = &progress,
                                             .micro_batch = find_micro_batch(job, job->plan.micro_batches, i)};
        if (!assignments[i].micro_batch)
            continue;
        progress.unfinished++;
        group_set_busy(scheduler->group, queue->replica, true);
        TAILQ_INSERT_TAIL(&queue->assignments, &assignments[i], link);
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
        *queue = (struct replica_queue){scheduler, scheduler->count++, TAILQ_HEAD_INITIALIZER(queue->assignments),
                                        PTHREAD_COND_INITIALIZER};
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
