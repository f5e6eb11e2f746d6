#include "launcher/serve/stop_signal.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>

static sem_t requested;
static volatile sig_atomic_t warned;

void stop_signal_raise(void)
{
    sem_post(&requested);
}

static void on_signal(int number)
{
    warned = warned || number == SIGUSR1;
    int saved = errno;
    stop_signal_raise();
    errno = saved;
}

static void handle(int number)
{
    sigaction(number, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
}

void stop_signal_install(void)
{
    sem_init(&requested, 0, 0);
    handle(SIGUSR1);
    handle(SIGUSR2);
}

void stop_signal_widen(void)
{
    handle(SIGINT);
    handle(SIGTERM);
}

void stop_signal_wait(void)
{
    while (sem_wait(&requested) != 0)
        continue;
}

bool stop_signal_was_warning(void)
{
    return warned;
}
