/* Time, and the way to wait for something that can only be polled. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Seconds on a clock that never steps. */
double clock_now(void);
void clock_sleep(double seconds);

/* pthread_cond_wait for at most `seconds`. */
void clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds);

/* Call between polls of a wait that began at `since`. It spins briefly, then sleeps for a small share of the time
 * already waited: a short wait stays short and a long one costs almost no processor time. */
void clock_back_off(double since);

/* The same with a longer spin, for ranks that compute in step: there every late wake-up delays them all. */
void clock_back_off_lockstep(double since);
