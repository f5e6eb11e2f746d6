/* A pool of threads for tasks that may wait for the workers or the disk. It grows as needed, up to a limit.
 *
 * A task is a function that runs each time the task is woken. It never runs on two threads at once, so it owns its
 * state. A task that is woken while it runs goes to the back of the queue afterwards, so busy runs take turns. */
#pragma once

#include "base/error.h"

#include <sys/queue.h>

/* Tasks with the same share run on only a quarter of the pool's threads, so that they cannot keep others waiting. A
 * zeroed share is ready for use, and only the pool touches it. */
struct task_share {
    int active;                /* its tasks that are running, or are in the pool's queue */
    struct task *first, *last; /* those that wait for that number to fall */
};

struct task {
    void (*function)(void *owner);
    void *owner;
    struct task_share *share; /* may be NULL */
    TAILQ_ENTRY(task) link;
    struct task *next_in_share;
    bool woken, running;
};

struct tasks;

/* `thread_name` must outlive the pool. */
struct tasks *tasks_create(const char *thread_name, struct error *err);

/* Waits until no task is left to run, and frees the pool. */
void tasks_destroy(struct tasks *tasks);

/* Makes the task run at least once more, starting after this call. */
void tasks_wake(struct tasks *tasks, struct task *task);

/* Returns whether the task is neither running nor queued. */
bool tasks_is_idle(struct tasks *tasks, const struct task *task);
