/* A named thread. A zeroed `struct thread` is not started, and joining it does nothing, which simplifies cleanup. */
#pragma once

#include "base/error.h"

#include <pthread.h>

struct thread {
    pthread_t handle;
    bool started;
};

/* Starts a thread that calls run(argument). `name` shows in top and in debuggers, and has at most 15 characters. */
bool thread_start(struct thread *thread, const char *name, void *(*run)(void *), void *argument, struct error *err);
void thread_join(struct thread *thread);
