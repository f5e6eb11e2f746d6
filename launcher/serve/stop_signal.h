/* The request to stop gracefully, which comes from a signal or from the API. Only the head acts on the request:
 * mpirun and Slurm signal every rank, and the workers must stay alive until the head has written its last snapshot. */
#pragma once

#include <stdbool.h>

/* Makes SIGUSR1 and SIGUSR2 request a stop. Call this function first of all, because by default they kill the
 * process. */
void stop_signal_install(void);

/* Makes SIGINT and SIGTERM request a stop too. Until there is something to save, it is better that they kill.
 *
 * It also tells the crash counters when a rank has failed. mpirun then sends the others SIGCONT and SIGTERM before it
 * kills them, and the head's own world_abort calls quick_exit. */
void stop_signal_catch_termination(void);

/* Requests a stop. Any thread or signal handler may call this function. */
void stop_signal_raise(void);

/* Blocks until a stop has been requested. */
void stop_signal_wait(void);

/* Returns whether SIGUSR1 has arrived, which is how Slurm warns of a time limit or of preemption. */
bool stop_signal_got_sigusr1(void);
