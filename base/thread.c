#include "base/thread.h"

#include <errno.h>

bool thread_start(struct thread *thread, const char *name, void *(*run)(void *), void *argument, struct error *err)
{
    errno = pthread_create(&thread->handle, NULL, run, argument);
    if (errno != 0)
        return fail_errno(err, "cannot start the %s thread", name);
    thread->started = true;
    pthread_setname_np(thread->handle, name);
    return true;
}

void thread_join(struct thread *thread)
{
    if (thread->started)
        pthread_join(thread->handle, NULL);
    thread->started = false;
}
