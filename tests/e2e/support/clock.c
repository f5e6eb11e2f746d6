/* A preloaded library that lets a test move a server's monotonic clock forward. The file that CLOCK_CONTROL names holds
 * the seconds to add, as an int. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static const volatile int *skipped;
static int (*real_gettime)(clockid_t, struct timespec *);
static int (*real_clockwait)(pthread_cond_t *, pthread_mutex_t *, clockid_t, const struct timespec *);

__attribute__((constructor)) static void set_up(void)
{
    real_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    real_clockwait = dlsym(RTLD_NEXT, "pthread_cond_clockwait");
    const char *path = getenv("CLOCK_CONTROL");
    if (!path)
        abort();
    skipped = mmap(NULL, sizeof *skipped, PROT_READ, MAP_SHARED, open(path, O_RDONLY), 0);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    if (!skipped)
        set_up();
    int status = real_gettime(clock, now);
    now->tv_sec += clock == CLOCK_MONOTONIC ? *skipped : 0;
    return status;
}

int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
                           const struct timespec *deadline)
{
    struct timespec real = *deadline;
    real.tv_sec -= clock == CLOCK_MONOTONIC ? *skipped : 0;
    return real_clockwait(condition, mutex, clock, &real);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
