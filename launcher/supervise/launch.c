/* tinkerd launch: runs the job, and runs it again until the head says that it stopped on purpose.
 *
 * mpirun's exit status is not believed: it can be 0 after losing a host, and mpirun may never exit at all. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/store/store.h"
#include "launcher/notices.h"
#include "launcher/subcommands.h"
#include "launcher/supervise/mpirun.h"

#define POLL_NANOSECONDS 100000000
#define GRACE_SECONDS 3.0    /* for mpirun to end a job that is over */
#define HEALTHY_SECONDS 60.0 /* of serving, after which a failure counts as the first */
#define FIRST_PAUSE 0.1

struct supervisor {
    const char *state_directory;
    sigset_t signals; /* blocked, and taken one at a time */
    int stop_requests;
};

struct outcome {
    enum phase phase;
    int wait_status;
    double served_seconds;
};

/* Returns after a short while, or as soon as a signal comes. */
static void doze(struct supervisor *supervisor)
{
    int number = sigtimedwait(&supervisor->signals, NULL, &(struct timespec){.tv_nsec = POLL_NANOSECONDS});
    supervisor->stop_requests += number > 0 && number != SIGCHLD;
}

static struct outcome watch_job(struct supervisor *supervisor, pid_t mpirun)
{
    struct outcome outcome = {0};
    double serving_since = INFINITY, over_since = INFINITY;
    bool asked = false;
    while (waitpid(mpirun, &outcome.wait_status, WNOHANG) == 0 && clock_now() - over_since < GRACE_SECONDS) {
        enum phase phase = notices_read_phase(supervisor->state_directory);
        if (phase == PHASE_SERVING)
            serving_since = fmin(serving_since, clock_now());
        /* A head that was killed says nothing, but lets go of the state directory. */
        if (phase > PHASE_SERVING || (phase == PHASE_SERVING && store_is_free(supervisor->state_directory, 0)))
            over_since = fmin(over_since, clock_now());
        if (supervisor->stop_requests > 1 || (supervisor->stop_requests > 0 && phase < PHASE_SERVING)) {
            kill(mpirun, SIGTERM);
            over_since = fmin(over_since, clock_now());
        } else if (supervisor->stop_requests > 0 && !asked) {
            log_info("asking the server to stop; interrupt again to kill it");
            asked = kill(mpirun, SIGUSR1) == 0;
        }
        doze(supervisor);
    }
    mpirun_kill_all();
    outcome.phase = notices_read_phase(supervisor->state_directory);
    outcome.served_seconds = fmax(clock_now() - serving_since, 0);
    return outcome;
}

static bool run_job(struct supervisor *supervisor, const struct mpirun *mpirun, struct outcome *outcome,
                    struct error *err)
{
    struct scratch scratch;
    if (!scratch_create(&scratch, err))
        return false;
    notices_write_phase(supervisor->state_directory, PHASE_UNKNOWN);
    pid_t child = mpirun_start(mpirun, &scratch, err);
    if (child > 0)
        *outcome = watch_job(supervisor, child);
    scratch_remove(&scratch);
    return child > 0;
}

static enum exit_status supervise(struct supervisor *supervisor, const struct mpirun *mpirun)
{
    for (int failures = 0;;) {
        struct outcome outcome;
        struct error err;
        if (!run_job(supervisor, mpirun, &outcome, &err))
            return exit_with(&err);
        /* A head that refuses before it has the state directory can only say so through mpirun. */
        bool refused_early = outcome.phase == PHASE_UNKNOWN && WIFEXITED(outcome.wait_status) &&
                             WEXITSTATUS(outcome.wait_status) == EXIT_USAGE;
        if (outcome.phase == PHASE_REFUSED || refused_early)
            return EXIT_USAGE;
        if (outcome.phase == PHASE_STOPPED || supervisor->stop_requests > 0)
            return outcome.phase == PHASE_STOPPED || outcome.phase < PHASE_SERVING ? EXIT_CLEAN : EXIT_FAILED;

        failures = outcome.served_seconds >= HEALTHY_SECONDS ? 1 : failures + 1;
        if (failures > mpirun->options->max_restarts) {
            log_error("the job has failed %d time(s) in a row; giving up (see --max-restarts)", failures);
            return EXIT_FAILED;
        }
        double pause = fmin(FIRST_PAUSE * exp2(failures - 1), mpirun->options->max_restart_pause);
        log_warning("the job failed; starting it again in %.1f s (restart %d of %d)", pause, failures,
                    mpirun->options->max_restarts);
        for (double start = clock_now(); clock_now() - start < pause && supervisor->stop_requests == 0;)
            doze(supervisor);
        if (supervisor->stop_requests > 0)
            return EXIT_CLEAN;
    }
}

/* The launcher's own lock covers the gaps between jobs, and is held until it exits. */
static bool claim_directory(const char *directory, struct error *err)
{
    int servers_lock = store_lock(directory, STORE_SERVER_LOCK, err);
    if (servers_lock >= 0)
        close(servers_lock);
    return servers_lock >= 0 && store_lock(directory, "launch.lock", err) >= 0;
}

enum exit_status subcommand_launch(char **words)
{
    static struct options options;
    struct error err;
    size_t count = 0;
    while (words[count])
        count++;
    char *to_server[count + 1];
    struct passed_words passed = {.to_server = to_server};
    if (!options_parse(SUBCOMMAND_LAUNCH, words, &options, &passed, &err))
        return exit_with(&err);
    if (options_print_if_asked(SUBCOMMAND_LAUNCH, &options))
        return EXIT_CLEAN;

    struct supervisor supervisor = {.state_directory = options.state_directory};
    static const int signals[] = {SIGCHLD, SIGINT, SIGTERM, SIGUSR1};
    sigemptyset(&supervisor.signals);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaddset(&supervisor.signals, signals[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not under nohup */
        sigaddset(&supervisor.signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &supervisor.signals, NULL);

    struct mpirun mpirun;
    if (!claim_directory(options.state_directory, &err) || !mpirun_prepare(&mpirun, &options, &passed, &err))
        return exit_with(&err);
    return supervise(&supervisor, &mpirun);
}
