#include "engine/head/runs/train_queue.h"

#include <sys/param.h>

#define MAX_MICRO_BATCHES_PER_PASS 64

/* A pipeline of P stages drains at the end of a command, so M passes keep it busy for M / (M + P - 1) of the time. With
 * this many for each stage, that is about nine tenths. */
#define PASSES_PER_STAGE 8

static const struct train_job *job_of(const struct assignment *assignment)
{
    return assignment->progress->job;
}

static struct tenant *tenant_of(const struct assignment *assignment)
{
    return job_of(assignment)->run->session->tenant;
}

void train_queue_init(struct train_queue *queue, struct group *group, int replica)
{
    *queue = (struct train_queue){group, replica, TAILQ_HEAD_INITIALIZER(queue->assignments)};
}

void train_queue_add(struct train_queue *queue, struct assignment *assignment)
{
    assignment->progress->unfinished++;
    group_set_busy(queue->group, queue->replica, true);
    TAILQ_INSERT_TAIL(&queue->assignments, assignment, link);
}

/* A job that has run out of memory is tried again, which is only safe if nothing else went wrong. So any other failure
 * replaces a shortage. */
static void fail_job(struct train_progress *progress, const struct error *err, struct memory_shortage shortage)
{
    if (progress->failed && (shortage.occurred || !progress->job->shortage.occurred))
        return;
    progress->failed = true;
    *progress->err = *err;
    progress->job->shortage = shortage;
}

static void remove_finished(struct train_queue *queue)
{
    for (struct assignment *assignment = TAILQ_FIRST(&queue->assignments), *next; assignment; assignment = next) {
        next = TAILQ_NEXT(assignment, link);
        struct train_progress *progress = assignment->progress;
        if (queue->group->engine->stopping && assignment->next < assignment->count)
            fail_job(progress, &(struct error){ERROR_SERVER, "the server is stopping"}, (struct memory_shortage){0});
        if (assignment->outstanding > 0 || (assignment->computed < assignment->count && !progress->failed))
            continue;
        TAILQ_REMOVE(&queue->assignments, assignment, link);
        group_set_busy(queue->group, queue->replica, false);
        if (--progress->unfinished == 0)
            pthread_cond_signal(&progress->finished);
    }
}

/* Returns the most passes that the next command may have. What is queued is cut into commands of equal size, so that
 * the last is not a short one, in which most stages would be idle. */
static int pass_limit(const struct train_queue *queue)
{
    size_t stages = (size_t)workers_layout(queue->group->workers)->stages, micro_batches = 0, cells = 0;
    if (stages <= 1)
        return 1;
    const struct assignment *assignment;
    TAILQ_FOREACH (assignment, &queue->assignments, link)
        for (int i = assignment->next; i < assignment->count; i++, micro_batches++)
            cells += assignment->micro_batches[i]->cells;
    size_t usual = MIN(PASSES_PER_STAGE * stages, MAX_TRAIN_ITEMS / 2);
    size_t commands = MAX((micro_batches + usual / 2) / usual, cells / MAX_PASS_CELLS + 1);
    return (int)CEIL_DIV(micro_batches, commands);
}

/* A command that is being made. */
struct draft {
    struct train_queue *queue;
    struct train_command *command;
    uint64_t clock; /* counts the turns, on from the engine's `scheduled_count` */
    size_t cells;
    int pass_start;    /* the index of the last pass's first micro-batch */
    int64_t pass_rows; /* that pass's rows */
};

/* The turns of a command count for good only once it is computed: see train_queue_finish. */
static void take_turn(struct draft *draft, struct assignment *taker)
{
    taker->turn = ++draft->clock;
    struct assignment *assignment;
    TAILQ_FOREACH (assignment, &draft->queue->assignments, link)
        if (tenant_of(assignment) == tenant_of(taker))
            assignment->tenant_turn = draft->clock;
}

/* Returns whether the assignment's next micro-batch can join the command, in its last pass or in a new one. */
static bool can_join(const struct draft *draft, const struct assignment *assignment, bool shares_pass)
{
    const struct train_command *command = draft->command;
    if (assignment->next == assignment->count || assignment->progress->failed)
        return false;
    if (command->count == 0)
        return true;
    const struct micro_batch *micro_batch = assignment->micro_batches[assignment->next];
    const struct train_job *job = job_of(assignment), *first = job_of(command->choices[draft->pass_start].assignment);
    if (draft->cells + micro_batch->cells > MAX_PASS_CELLS || job->may_overcommit != first->may_overcommit ||
        assignment->next < assignment->alone)
        return false;
    return !shares_pass || (assignment->pass != command->passes && micro_batch->rows <= job->run->record.token_budget &&
                            draft->pass_rows + micro_batch->rows <= first->run->record.token_budget &&
                            job->training->forward_only == first->training->forward_only);
}

static bool has_waited_longer(const struct assignment *one, const struct assignment *other)
{
    return one->tenant_turn != other->tenant_turn ? one->tenant_turn < other->tenant_turn : one->turn < other->turn;
}

/* Adds the micro-batch that has waited longest among those that can join, and returns false if there is none. */
static bool add_micro_batch(struct draft *draft, bool shares_pass)
{
    struct train_command *command = draft->command;
    struct assignment *candidate, *best = NULL;
    TAILQ_FOREACH (candidate, &draft->queue->assignments, link)
        if (can_join(draft, candidate, shares_pass) && (!best || has_waited_longer(candidate, best)))
            best = candidate;
    if (!best || command->count == MAX_TRAIN_ITEMS)
        return false;
    if (!shares_pass) {
        command->passes++;
        draft->pass_start = command->count;
        draft->pass_rows = 0;
    }
    const struct micro_batch *micro_batch = best->micro_batches[best->next++];
    command->choices[command->count++] = (struct train_choice){best, micro_batch, shares_pass};
    draft->pass_rows += micro_batch->rows;
    draft->cells += micro_batch->cells;
    best->outstanding++;
    best->pass = command->passes;
    take_turn(draft, best);
    return true;
}

bool train_queue_take(struct train_queue *queue, const struct train_command *present, struct train_command *out)
{
    remove_finished(queue);
    struct draft draft = {queue, out, queue->group->engine->scheduled_count};
    struct assignment *assignment;
    TAILQ_FOREACH (assignment, &queue->assignments, link) {
        assignment->turn = 0;
        assignment->tenant_turn = tenant_of(assignment)->last_scheduled;
        assignment->pass = 0;
    }
    for (int i = 0; present && i < present->count; i++)
        take_turn(&draft, present->choices[i].assignment);
    out->count = out->passes = 0;
    for (int limit = pass_limit(queue); out->passes < limit && add_micro_batch(&draft, false);) {
        const struct assignment *first = out->choices[draft.pass_start].assignment;
        if (first->next <= first->alone)
            break;
        while (out->count - draft.pass_start < MAX_MICRO_BATCHES_PER_PASS && add_micro_batch(&draft, true))
            continue;
    }
    return out->count > 0;
}

void train_queue_finish(struct train_queue *queue, const struct train_command *command, const struct reply *reply)
{
    /* Micro-batches that lack memory together may each fit alone, and one that does not must not fail the others. That
     * holds within a pass too, since a micro-batch of few rows may have an image that needs much memory. */
    bool splits = reply->failed && reply->changed_nothing && command->count > 1;
    for (const struct train_choice *choice = command->choices; choice < command->choices + command->count; choice++) {
        struct assignment *assignment = choice->assignment;
        struct train_job *job = assignment->progress->job;
        if (splits) {
            assignment->alone = MAX(assignment->alone, assignment->computed) + 1;
        } else if (reply->failed) {
            fail_job(assignment->progress, &reply->error, reply->shortage);
        } else if (!reply->declined) {
            job->computed[choice->micro_batch - job->plan.micro_batches] = true;
            assignment->computed++;
            tenant_of(assignment)->last_scheduled = ++queue->group->engine->scheduled_count;
            TAILQ_REMOVE(&queue->assignments, assignment, link);
            TAILQ_INSERT_TAIL(&queue->assignments, assignment, link);
        }
        if (--assignment->outstanding == 0)
            assignment->next = assignment->computed;
    }
    remove_finished(queue);
}
