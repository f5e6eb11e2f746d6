/* The request to stop gracefully, from a signal or from the API. Only the head acts on it: mpirun and Slurm signal
 * every rank, and the workers must outlive the head's last snapshot. */
#pragma once

/* From now on SIGUSR1 asks for a stop. Call it first of all, because by default that signal kills. */
void stop_signal_install(void);

/* SIGINT and SIGTERM then do the same. Until there is something to save, they are better left to kill. */
void stop_signal_widen(void);

void stop_signal_raise(void);
void stop_signal_wait(void);
