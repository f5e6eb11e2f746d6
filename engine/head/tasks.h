/* Threads for tasks which may block, on the workers or on the disk. There are as many as are needed, up to a limit.
 *
 * A task never runs on two threads at once, so it owns its state. One that is poked while it runs goes to the back of
 * the queue afterwards, which is what makes runs take turns. */
#pragma once

#include "base/error.h"

#include <sys/queue.h>

struct task {
    void (*function)(void *owner);
    void *owner;
    TAILQ_ENTRY(task) link;
    bool woken, running;
};

struct tasks;

struct tasks *tasks_create(struct error *err);

/* Waits until no task is left to run. */
void tasks_destroy(struct tasks *tasks);

/* Makes the task run at least once more, starting after this call. */
void tasks_wake(struct tasks *tasks, struct task *task);

/* Whether it is neither running nor about to. */
bool tasks_is_idle(struct tasks *tasks, const struct task *task);
