#include "engine/head/tasks.h"

#include "base/memory.h"
#include "base/thread.h"

#include <stdlib.h>

#define MAX_THREADS 1024
#define MAX_THREADS_PER_SHARE (MAX_THREADS / 4)

struct tasks {
    const char *thread_name;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, task) queue;
    int queued, running;
    bool closing;
    int thread_count;
    struct thread threads[MAX_THREADS];
};

/* Puts a task in the pool's queue and returns true, or else leaves it to wait in its share. */
static bool enqueue(struct tasks *tasks, struct task *task)
{
    struct task_share *share = task->share;
    if (share && share->active == MAX_THREADS_PER_SHARE) {
        task->next_in_share = NULL;
        *(share->first ? &share->last->next_in_share : &share->first) = task;
        share->last = task;
        return false;
    }
    if (share)
        share->active++;
    TAILQ_INSERT_TAIL(&tasks->queue, task, link);
    tasks->queued++;
    return true;
}

/* Gives the place of a task that has returned to the next one of its share. */
static void leave_share(struct tasks *tasks, struct task_share *share)
{
    struct task *next = share->first;
    share->active--;
    if (next) {
        share->first = next->next_in_share;
        enqueue(tasks, next);
    }
}

static void *task_thread(void *argument)
{
    struct tasks *tasks = argument;
    pthread_mutex_lock(&tasks->lock);
    while (!tasks->closing || tasks->running > 0 || !TAILQ_EMPTY(&tasks->queue)) {
        struct task *task = TAILQ_FIRST(&tasks->queue);
        if (!task) {
            pthread_cond_wait(&tasks->changed, &tasks->lock);
            continue;
        }
        TAILQ_REMOVE(&tasks->queue, task, link);
        tasks->queued--;
        task->woken = false;
        task->running = true;
        tasks->running++;
        pthread_mutex_unlock(&tasks->lock);
        task->function(task->owner);
        pthread_mutex_lock(&tasks->lock);
        tasks->running--;
        task->running = false;
        if (task->share)
            leave_share(tasks, task->share);
        if (task->woken)
            enqueue(tasks, task);
    }
    pthread_cond_broadcast(&tasks->changed);
    pthread_mutex_unlock(&tasks->lock);
    return NULL;
}

static bool add_thread(struct tasks *tasks, struct error *err)
{
    bool started = thread_start(&tasks->threads[tasks->thread_count], tasks->thread_name, task_thread, tasks, err);
    tasks->thread_count += started;
    return started;
}

struct tasks *tasks_create(const char *thread_name, struct error *err)
{
    struct tasks *tasks = memory_new(1, sizeof *tasks, err);
    if (!tasks)
        return NULL;
    tasks->thread_name = thread_name;
    pthread_mutex_init(&tasks->lock, NULL);
    pthread_cond_init(&tasks->changed, NULL);
    TAILQ_INIT(&tasks->queue);
    if (add_thread(tasks, err))
        return tasks;
    free(tasks);
    return NULL;
}

void tasks_destroy(struct tasks *tasks)
{
    if (!tasks)
        return;
    pthread_mutex_lock(&tasks->lock);
    tasks->closing = true;
    pthread_cond_broadcast(&tasks->changed);
    pthread_mutex_unlock(&tasks->lock);
    for (int i = 0; i < tasks->thread_count; i++)
        thread_join(&tasks->threads[i]);
    free(tasks);
}

void tasks_wake(struct tasks *tasks, struct task *task)
{
    pthread_mutex_lock(&tasks->lock);
    if (!task->woken && !task->running && enqueue(tasks, task)) {
        pthread_cond_signal(&tasks->changed);
        struct error ignored; /* the task then waits for an existing thread */
        if (tasks->queued + tasks->running > tasks->thread_count && tasks->thread_count < MAX_THREADS &&
            !tasks->closing)
            (void)add_thread(tasks, &ignored);
    }
    task->woken = true;
    pthread_mutex_unlock(&tasks->lock);
}

bool tasks_is_idle(struct tasks *tasks, const struct task *task)
{
    pthread_mutex_lock(&tasks->lock);
    bool idle = !task->woken && !task->running;
    pthread_mutex_unlock(&tasks->lock);
    return idle;
}
