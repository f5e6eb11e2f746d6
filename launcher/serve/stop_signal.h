/* The request to stop gracefully, from a signal or from the API. Only the head acts on it: mpirun and Slurm signal
 * every rank, and the workers must outlive the head's last snapshot. */
#pragma once

#include <stdbool.h>
/* From now on SIGUSR1 and SIGUSR2 ask for a stop. Call it first of all, because by default they kill. */
void stop_signal_install(void);

/* SIGINT and SIGTERM then do the same. Until there is something to save, they are better left to kill. */
void stop_signal_catch_termination(void);

void stop_signal_raise(void);
void stop_signal_wait(void);

/* Whether SIGUSR1 has come, which is how Slurm warns of a time limit or of preemption. */
bool stop_signal_got_sigusr1(void);
