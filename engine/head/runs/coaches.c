#include "engine/head/runs/coaches.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SHARES 64 /* of a pass */

struct progress {
    struct lesson *lesson;
    int unfinished; /* assignments */
    bool failed;
    struct error *err;
    pthread_cond_t finished;
};

/* The pieces of a lesson that fall to one replica, which computes them in the plan's order. */
struct assignment {
    TAILQ_ENTRY(assignment) link;
    struct progress *progress;
    const struct micro_batch *micro_batch; /* the next */
};

/* Under the engine's lock. */
struct coach {
    struct coaches *coaches;
    int replica;
    TAILQ_HEAD(, assignment) queue;
    pthread_cond_t woken;
    struct thread thread;
};

struct coaches {
    struct group *group;
    bool closing;
    int count;
    struct coach each[];
};

static struct tenant *tenant_of(const struct assignment *assignment)
{
    return assignment->progress->lesson->run->session->tenant;
}

static bool may_share(const struct assignment *first, const struct assignment *other, int rows)
{
    const struct lesson *lesson = first->progress->lesson;
    return rows + other->micro_batch->rows <= lesson->run->record.token_budget &&
           other->progress->lesson->training->forward_only == lesson->training->forward_only &&
           other->progress->lesson->may_overdraw == lesson->may_overdraw;
}

/* Takes the assignments of the next pass off the queue. */
static int choose(struct coach *coach, struct assignment **chosen)
{
    struct engine *engine = coach->coaches->group->engine;
    int count = 0;
    for (int rows = 0; count < MOST_SHARES; rows += chosen[count++]->micro_batch->rows) {
        struct assignment *each, *best = NULL;
        TAILQ_FOREACH (each, &coach->queue, link)
            if ((count == 0 || may_share(chosen[0], each, rows)) &&
                (!best || tenant_of(each)->last_turn < tenant_of(best)->last_turn))
                best = each;
        if (!best)
            break;
        TAILQ_REMOVE(&coach->queue, best, link);
        tenant_of(best)->last_turn = ++engine->turns;
        chosen[count] = best;
    }
    return count;
}

static const float *keep_logprobs(const struct assignment *assignment, const float *logprobs)
{
    const struct lesson *lesson = assignment->progress->lesson;
    for (int place = assignment->micro_batch->first;
         place < assignment->micro_batch->first + assignment->micro_batch->count; place++) {
        size_t count = datum_target_count(&lesson->ordered[place]);
        memcpy(lesson->logprobs + lesson->starts[lesson->plan.order[place]], logprobs, count * sizeof *logprobs);
        logprobs += count;
    }
    return logprobs;
}

static bool run_pass(const struct coach *coach, struct assignment *const *chosen, int count, struct shortage *shortage,
                     struct error *err)
{
    const struct group *group = coach->coaches->group;
    struct train_order orders[MOST_SHARES];
    for (int i = 0; i < count; i++) {
        const struct lesson *lesson = chosen[i]->progress->lesson;
        orders[i] = (struct train_order){lesson->run->residence.adapter, *lesson->training};
        orders[i].training.datums = lesson->ordered + chosen[i]->micro_batch->first;
        orders[i].training.datum_count = chosen[i]->micro_batch->count;
    }
    struct command command = {COMMAND_TRAIN, .train = {count, orders, chosen[0]->progress->lesson->may_overdraw}};
    struct call call;
    if (group->engine->stopping)
        return fail(err, ERROR_SERVER, "the server is stopping");
    if (!workers_begin_call(group->workers, coach->replica, &command, &call, err))
        return false;
    struct received received;
    workers_receive(group->workers, call.ticket, &received);
    workers_end_call(&call);
    bool ok = !received.reply.failed;
    const float *logprobs = received.reply.logprobs;
    for (int i = 0; ok && i < count; i++)
        logprobs = keep_logprobs(chosen[i], logprobs);
    *err = received.reply.error;
    *shortage = received.reply.shortage;
    received_free(&received);
    return ok;
}

/* The first piece from `micro_batch` on that falls to a replica of the crew and is still to be computed, or NULL. */
static const struct micro_batch *find_micro_batch(const struct lesson *lesson, const struct micro_batch *micro_batch,
                                                  int replica)
{
    const struct micro_batch *first = lesson->plan.micro_batches, *end = first + lesson->plan.micro_batch_count;
    while (micro_batch < end && (micro_batch->replica != replica || lesson->computed[micro_batch - first]))
        micro_batch++;
    return micro_batch < end ? micro_batch : NULL;
}

static void move_on(struct coach *coach, struct assignment *assignment, const struct error *failure,
                    struct shortage shortage)
{
    struct progress *progress = assignment->progress;
    if (failure && !progress->failed) {
        progress->failed = true;
        *progress->err = *failure;
        progress->lesson->shortage = shortage;
    }
    progress->lesson->computed[assignment->micro_batch - progress->lesson->plan.micro_batches] = !failure;
    assignment->micro_batch =
        find_micro_batch(progress->lesson, assignment->micro_batch + 1, assignment->micro_batch->replica);
    if (assignment->micro_batch && !progress->failed) {
        TAILQ_INSERT_TAIL(&coach->queue, assignment, link);
        return;
    }
    group_set_busy(coach->coaches->group, coach->replica, false);
    if (--progress->unfinished == 0)
        pthread_cond_signal(&progress->finished);
}

static void *coach_replica(void *argument)
{
    struct coach *coach = argument;
    pthread_mutex_t *lock = &coach->coaches->group->engine->lock;
    pthread_mutex_lock(lock);
    while (!coach->coaches->closing) {
        struct assignment *chosen[MOST_SHARES];
        int count = choose(coach, chosen);
        if (count == 0) {
            pthread_cond_wait(&coach->woken, lock);
            continue;
        }
        struct error err;
        struct shortage shortage = {0};
        pthread_mutex_unlock(lock);
        bool ok = run_pass(coach, chosen, count, &shortage, &err);
        pthread_mutex_lock(lock);
        for (int i = 0; i < count; i++)
            move_on(coach, chosen[i], ok ? NULL : &err, shortage);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

bool coaches_teach(struct coaches *coaches, struct lesson *lesson, struct arena *arena, struct error *err)
{
    struct progress progress = {lesson, .err = err, .finished = PTHREAD_COND_INITIALIZER};
    struct assignment *assignments = arena_new(arena, (size_t)lesson->crew->count, sizeof *assignments, err);
    lesson->shortage = (struct shortage){0};
    if (!assignments)
        return false;
    pthread_mutex_lock(&coaches->group->engine->lock);
    for (int i = 0; i < lesson->crew->count; i++) {
        struct coach *coach = &coaches->each[lesson->crew->replicas[i]];
        assignments[i] = (struct assignment){.progress = &progress,
                                             .micro_batch = find_micro_batch(lesson, lesson->plan.micro_batches, i)};
        if (!assignments[i].micro_batch)
            continue;
        progress.unfinished++;
        group_set_busy(coaches->group, coach->replica, true);
        TAILQ_INSERT_TAIL(&coach->queue, &assignments[i], link);
        pthread_cond_signal(&coach->woken);
    }
    while (progress.unfinished > 0)
        pthread_cond_wait(&progress.finished, &coaches->group->engine->lock);
    pthread_mutex_unlock(&coaches->group->engine->lock);
    return !progress.failed;
}

struct coaches *coaches_create(struct group *group, struct error *err)
{
    struct coaches *coaches = memory_new(1, sizeof *coaches + (size_t)group->scaling.count * sizeof(struct coach), err);
    if (!coaches)
        return NULL;
    coaches->group = group;
    while (coaches->count < group->scaling.count) {
        struct coach *coach = &coaches->each[coaches->count];
        *coach =
            (struct coach){coaches, coaches->count++, TAILQ_HEAD_INITIALIZER(coach->queue), PTHREAD_COND_INITIALIZER};
        if (!thread_start(&coach->thread, "coach", coach_replica, coach, err)) {
            coaches_destroy(coaches);
            return NULL;
        }
    }
    return coaches;
}

void coaches_destroy(struct coaches *coaches)
{
    if (!coaches)
        return;
    for (struct coach *coach = coaches->each; coach < coaches->each + coaches->count; coach++) {
        pthread_mutex_lock(&coaches->group->engine->lock);
        coaches->closing = true;
        pthread_cond_signal(&coach->woken);
        pthread_mutex_unlock(&coaches->group->engine->lock);
        thread_join(&coach->thread);
    }
    free(coaches);
}
