/* Monotonic time, sleeping, and back-off for loops that have to poll. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Returns the time in seconds on the monotonic clock. */
double clock_now(void);
void clock_sleep(double seconds);

/* Waits like pthread_cond_wait, but for at most `seconds`. */
void clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds);

/* Pauses between two polls of a wait that began at clock_now() == `since`. At first it only yields, and later it sleeps
 * for a small fraction of the time already waited. A short wait thus stays short, and a long one costs almost no
 * processor time. */
void clock_back_off(double since);

/* Pauses like clock_back_off, but releases the mutex meanwhile, and ends early if the condition is signalled. */
void clock_back_off_waiting(pthread_cond_t *condition, pthread_mutex_t *mutex, double since);

/* Pauses like clock_back_off, but spins for longer before it sleeps. It is for ranks that compute in lockstep, where
 * one late wake-up delays them all. */
void clock_back_off_lockstep(double since);
