#include "engine/head/runs/train_scheduler.h"

#include "base/log.h"
#include "engine/head/groups/dispatcher.h"
#include "engine/head/runs/train_queue.h"

#include <stdlib.h>
#include <string.h>

struct train_replica {
    struct train_queue queue;
    struct channel channel;
    struct train_command commands[CHANNEL_DEPTH]; /* the outstanding ones, by their numbers on the channel */
};

struct train_scheduler {
    struct group *group;
    struct train_replica replicas[];
};

/* Copies the outputs of a micro-batch into its job, and returns where the next micro-batch's begin. */
static const float *store_outputs(const struct train_choice *choice, const float *outputs)
{
    const struct train_job *job = choice->assignment->progress->job;
    for (int i = choice->micro_batch->first; i < choice->micro_batch->first + choice->micro_batch->count; i++) {
        size_t count = datum_output_count(&job->ordered[i]);
        memcpy(job->outputs + job->starts[job->plan.order[i]], outputs, count * sizeof *outputs);
        outputs += count;
    }
    return outputs;
}

static struct train_item item_of(const struct train_choice *choice)
{
    const struct train_job *job = choice->assignment->progress->job;
    struct train_item item = {job->run->loaded.adapter, *job->training, job->run->record.token_budget,
                              choice->shares_pass, job->run->session->tenant->handle};
    item.training.datums = job->ordered + choice->micro_batch->first;
    item.training.datum_count = choice->micro_batch->count;
    return item;
}

static struct train_command *command_numbered(struct train_replica *replica, uint64_t number)
{
    return &replica->commands[number % CHANNEL_DEPTH];
}

static bool send_next(void *owner)
{
    struct train_replica *replica = owner;
    struct channel *channel = &replica->channel;
    const struct group *group = replica->queue.group;
    const struct train_command *present =
        channel_outstanding(channel) > 0 ? command_numbered(replica, channel->finished) : NULL;
    struct train_command *next = command_numbered(replica, channel->sent);
    pthread_mutex_lock(&group->engine->lock);
    bool has_work = train_queue_take(&replica->queue, present, next);
    pthread_mutex_unlock(&group->engine->lock);
    if (!has_work)
        return false;
    log_debug("group %s: replica %d gets %d micro-batch(es) in %d pass(es)", group->options->name,
              group->options->first_replica + channel->replica, next->count, next->passes);
    struct train_item items[MAX_TRAIN_ITEMS];
    for (int i = 0; i < next->count; i++)
        items[i] = item_of(&next->choices[i]);
    bool may_overcommit = next->choices->assignment->progress->job->may_overcommit;
    channel_send(channel, &(struct command){COMMAND_TRAIN, .train = {next->count, items, may_overcommit}});
    return true;
}

static void finish(void *owner, uint64_t number, const struct reply *reply)
{
    struct train_replica *replica = owner;
    const struct train_command *command = command_numbered(replica, number);
    const float *outputs = reply->outputs;
    for (int i = 0; !reply->declined && !reply->failed && i < command->count; i++)
        outputs = store_outputs(&command->choices[i], outputs);
    pthread_mutex_lock(&replica->queue.group->engine->lock);
    train_queue_finish(&replica->queue, command, reply);
    pthread_mutex_unlock(&replica->queue.group->engine->lock);
}

/* Returns an assignment for each replica of the job's set, with its micro-batches that are not yet computed. */
static struct assignment *assign(struct train_progress *progress, struct arena *arena, struct error *err)
{
    const struct train_job *job = progress->job;
    const struct micro_batch_plan *plan = &job->plan;
    struct assignment *assignments = arena_new(arena, (size_t)job->replica_set->count, sizeof *assignments, err);
    const struct micro_batch **lists =
        arena_new(arena, (size_t)plan->micro_batch_count, sizeof(const struct micro_batch *), err);
    int *ends = arena_new(arena, (size_t)job->replica_set->count, sizeof *ends, err); /* of each list, so far */
    if (!assignments || !lists || !ends)
        return NULL;
    for (int i = 0; i < plan->micro_batch_count; i++)
        assignments[plan->micro_batches[i].replica].count += !job->computed[i];
    for (int i = 0, start = 0; i < job->replica_set->count; start += assignments[i++].count) {
        assignments[i].progress = progress;
        assignments[i].micro_batches = lists + start;
        ends[i] = start;
    }
    for (int i = 0; i < plan->micro_batch_count; i++)
        if (!job->computed[i])
            lists[ends[plan->micro_batches[i].replica]++] = &plan->micro_batches[i];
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
        struct train_replica *replica = &scheduler->replicas[job->replica_set->replicas[i]];
        if (assignments[i].count == 0)
            continue;
        train_queue_add(&replica->queue, &assignments[i]);
        channel_wake(&replica->channel, true);
    }
    while (progress.unfinished > 0)
        pthread_cond_wait(&progress.finished, &scheduler->group->engine->lock);
    pthread_mutex_unlock(&scheduler->group->engine->lock);
    return !progress.failed;
}

struct train_scheduler *train_scheduler_create(struct group *group, struct error *err)
{
    static const struct channel_methods methods = {send_next, finish};
    struct train_scheduler *scheduler =
        memory_new(1, sizeof *scheduler + (size_t)group->scaling.count * sizeof(struct train_replica), err);
    if (!scheduler)
        return NULL;
    scheduler->group = group;
    for (int i = 0; i < group->scaling.count; i++) {
        struct train_replica *replica = &scheduler->replicas[i];
        train_queue_init(&replica->queue, group, i);
        channel_init(&replica->channel, group->engine->train_dispatcher, group->workers, i, &methods, replica);
    }
    return scheduler;
}

void train_scheduler_destroy(struct train_scheduler *scheduler)
{
    free(scheduler);
}
