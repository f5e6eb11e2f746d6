#include "launcher/serve/stop_signal.h"

#include "engine/store/crash_counters.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>

static sem_t requested;
static volatile sig_atomic_t got_sigusr1;

void stop_signal_raise(void)
{
    sem_post(&requested);
}

static void on_signal(int number)
{
    got_sigusr1 = got_sigusr1 || number == SIGUSR1;
    int saved = errno;
    if (number == SIGCONT || number == SIGTERM)
        crash_counters_note_failure();
    if (number != SIGCONT)
        stop_signal_raise();
    errno = saved;
}

static void install_handler(int number)
{
    sigaction(number, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
}

void stop_signal_install(void)
{
    sem_init(&requested, 0, 0);
    install_handler(SIGUSR1);
    install_handler(SIGUSR2);
}

void stop_signal_catch_termination(void)
{
    install_handler(SIGINT);
    install_handler(SIGTERM);
    install_handler(SIGCONT);
    (void)at_quick_exit(crash_counters_note_failure);
}

void stop_signal_wait(void)
{
    while (sem_wait(&requested) != 0)
        continue;
}

bool stop_signal_got_sigusr1(void)
{
    return got_sigusr1;
}
