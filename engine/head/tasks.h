/* A few threads that take turns at tasks which may block, on the workers or on the disk.
 *
 * A task never runs on two threads at once, so it owns its state. One that is poked while it runs goes to the back of
 * the queue afterwards, which is what makes runs take turns. */
#pragma once

#include <sys/queue.h>

#include "base/error.h"

struct task {
    void (*perform)(void *owner);
    void *owner;
    TAILQ_ENTRY(task) link;
    bool poked, running;
};

struct tasks;

struct tasks *tasks_create(int threads, struct error *err);

/* Waits until no task is left to run. */
void tasks_destroy(struct tasks *tasks);

/* Makes the task run at least once more, starting after this call. */
void tasks_poke(struct tasks *tasks, struct task *task);
