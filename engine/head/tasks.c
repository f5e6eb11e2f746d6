#include "engine/head/tasks.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/thread.h"

struct tasks {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, task) queue;
    int running;
    bool closing;
    int thread_count;
    struct thread threads[];
};

static void *serve(void *argument)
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
        task->poked = false;
        task->running = true;
        tasks->running++;
        pthread_mutex_unlock(&tasks->lock);
        task->perform(task->owner);
        pthread_mutex_lock(&tasks->lock);
        tasks->running--;
        task->running = false;
        if (task->poked)
            TAILQ_INSERT_TAIL(&tasks->queue, task, link);
    }
    pthread_cond_broadcast(&tasks->changed);
    pthread_mutex_unlock(&tasks->lock);
    return NULL;
}

struct tasks *tasks_create(int threads, struct error *err)
{
    struct tasks *tasks = memory_new(1, sizeof *tasks + (size_t)threads * sizeof(struct thread), err);
    if (!tasks)
        return NULL;
    pthread_mutex_init(&tasks->lock, NULL);
    pthread_cond_init(&tasks->changed, NULL);
    TAILQ_INIT(&tasks->queue);
    tasks->thread_count = threads;
    for (int i = 0; i < threads; i++) {
        if (!thread_start(&tasks->threads[i], "task", serve, tasks, err)) {
            tasks_destroy(tasks);
            return NULL;
        }
    }
    return tasks;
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

void tasks_poke(struct tasks *tasks, struct task *task)
{
    pthread_mutex_lock(&tasks->lock);
    if (!task->poked && !task->running) {
        TAILQ_INSERT_TAIL(&tasks->queue, task, link);
        pthread_cond_signal(&tasks->changed);
    }
    task->poked = true;
    pthread_mutex_unlock(&tasks->lock);
}
