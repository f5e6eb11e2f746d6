/* A named thread that may be joined whether or not it was ever started. Zeroed is not started. */
#pragma once

#include "base/error.h"

#include <pthread.h>

struct thread {
    pthread_t handle;
    bool started;
};

/* `name` shows in top and in debuggers; at most 15 characters. */
bool thread_start(struct thread *thread, const char *name, void *(*run)(void *), void *argument, struct error *err);
void thread_join(struct thread *thread);
