#include "base/clock.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <time.h>

#define SPIN_SECONDS 200e-6
#define LOCKSTEP_SPIN_SECONDS 20e-3
#define SLEEP_FRACTION (1.0 / 16)
#define MAX_SLEEP_SECONDS 4e-3

static struct timespec to_timespec(double seconds)
{
    return (struct timespec){.tv_sec = (time_t)seconds, .tv_nsec = (long)((seconds - floor(seconds)) * 1e9)};
}

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void clock_sleep(double seconds)
{
    struct timespec left = to_timespec(seconds);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

void clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds)
{
    struct timespec deadline = to_timespec(clock_now() + seconds);
    pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &deadline);
}

/* Returns how long a wait sleeps before its next poll, or 0 if it is still to spin. */
static double pause_seconds(double since)
{
    double waited = clock_now() - since;
    return waited < SPIN_SECONDS ? 0 : fmin(waited * SLEEP_FRACTION, MAX_SLEEP_SECONDS);
}

void clock_back_off(double since)
{
    double seconds = pause_seconds(since);
    if (seconds > 0)
        clock_sleep(seconds);
    else
        sched_yield();
}

void clock_back_off_waiting(pthread_cond_t *condition, pthread_mutex_t *mutex, double since)
{
    double seconds = pause_seconds(since);
    if (seconds > 0) {
        clock_wait(condition, mutex, seconds);
        return;
    }
    pthread_mutex_unlock(mutex);
    sched_yield();
    pthread_mutex_lock(mutex);
}

void clock_back_off_lockstep(double since)
{
    clock_back_off(since + LOCKSTEP_SPIN_SECONDS);
}
