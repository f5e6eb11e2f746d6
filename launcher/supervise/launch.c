/* tinkerd launch: runs the job, and runs it again until the head says that it stopped on purpose.
 *
 * mpirun's exit status is not believed: it can be 0 after losing a host, and mpirun may never exit at all. */
#include "base/clock.h"
#include "base/log.h"
#include "engine/store/store.h"
#include "launcher/notices.h"
#include "launcher/placement/inventory.h"
#include "launcher/placement/sizing.h"
#include "launcher/slurm.h"
#include "launcher/subcommands.h"
#include "launcher/supervise/mpirun.h"
#include "launcher/supervise/roster.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_NANOSECONDS 100000000
#define GRACE_SECONDS 3.0    /* for mpirun to end a job that is over */
#define HEALTHY_SECONDS 60.0 /* of serving, after which a failure counts as the first */
#define FIRST_PAUSE 0.1

struct supervisor {
    const char *state_directory;
    sigset_t signals; /* blocked, and taken one at a time */
    int stop_requests;

    bool warned; /* by SIGUSR1, which the job is then passed; other requests reach it as SIGUSR2 */

    struct job_shape first_job; /* as the command line has it */
    struct roster roster, before_resizing;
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
    supervisor->warned = supervisor->warned || number == SIGUSR1;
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
        if (phase > PHASE_SERVING ||
            (phase == PHASE_SERVING && store_lock_is_free(supervisor->state_directory, STORE_SERVER_LOCK, 0)))
            over_since = fmin(over_since, clock_now());
        if (supervisor->stop_requests > 1 || (supervisor->stop_requests > 0 && phase < PHASE_SERVING)) {
            kill(mpirun, SIGTERM);
            over_since = fmin(over_since, clock_now());
        } else if (supervisor->stop_requests > 0 && !asked) {
            log_info("asking the server to stop; interrupt again to kill it");
            asked = kill(mpirun, supervisor->warned ? SIGUSR1 : SIGUSR2) == 0;
        }
        doze(supervisor);
    }
    mpirun_kill_all();
    outcome.phase = notices_read_phase(supervisor->state_directory);
    outcome.served_seconds = fmax(clock_now() - serving_since, 0);
    return outcome;
}

static bool describe_job(const struct supervisor *supervisor, const struct options *options, struct job_shape *shape,
                         struct error *err)
{
    if (!roster_describe(&supervisor->roster, options, &shape->hosts, shape->sizes, sizeof shape->sizes, err))
        return false;
    for (int i = 0; i < shape->hosts.count; i++)
        shape->ranks += shape->hosts.hosts[i].ranks;
    return true;
}

static bool run_job(struct supervisor *supervisor, const struct mpirun *mpirun, struct outcome *outcome,
                    struct error *err)
{
    struct job_shape resized = {0};
    struct scratch scratch;
    pid_t child = -1;
    if ((!supervisor->roster.changed || describe_job(supervisor, mpirun->options, &resized, err)) &&
        scratch_create(&scratch, err)) {
        notices_write_phase(supervisor->state_directory, PHASE_UNKNOWN);
        child = mpirun_start(mpirun, supervisor->roster.changed ? &resized : &supervisor->first_job, &scratch, err);
        if (child > 0)
            *outcome = watch_job(supervisor, child);
        scratch_remove(&scratch);
        roster_collect(&supervisor->roster, supervisor->state_directory);
    }
    hostlist_free(&resized.hosts);
    return child > 0;
}

/* The launcher's own host stays, because the batch script runs there. */
static void shrink_allocation(struct supervisor *supervisor, const struct options *options)
{
    struct job_shape shape = {0};
    struct error ignored;
    char own_name[HOST_NAME_SIZE] = "";
    inventory_own_name(own_name);
    if (describe_job(supervisor, options, &shape, &ignored) && hostlist_add(&shape.hosts, own_name, 0, &ignored) &&
        slurm_shrink(&shape.hosts)) {
        roster_forget_spares(&supervisor->roster);
        roster_free(&supervisor->before_resizing);
        hostlist_free(&supervisor->first_job.hosts);
    }
    hostlist_free(&shape.hosts);
}

static void undo_resizing(struct supervisor *supervisor)
{
    log_warning("the job cannot start at its new size; going back to the old one");
    roster_free(&supervisor->roster);
    supervisor->roster = supervisor->before_resizing;
    supervisor->before_resizing = (struct roster){0};
    memset(supervisor->roster.ceilings, 0, sizeof supervisor->roster.ceilings); /* or it would try again and again */
}

static void resize(struct supervisor *supervisor, const struct options *options)
{
    struct error err;
    supervisor->before_resizing = roster_copy(&supervisor->roster);
    if (roster_grant_wish(&supervisor->roster, &supervisor->first_job.hosts, &err)) {
        shrink_allocation(supervisor, options);
    } else {
        log_error("%s", err.message);
        undo_resizing(supervisor);
    }
}

/* After a failure, waits for all of the job's hosts to answer, and at last goes on without those that do not. */
static void look_for_lost_hosts(struct supervisor *supervisor, const struct mpirun *mpirun)
{
    struct job_shape shape = {0};
    struct hostlist lost = {0};
    struct error err;
    bool missing =
        supervisor->roster.job && describe_job(supervisor, mpirun->options, &shape, &err) && shape.hosts.count > 1;
    for (double start = clock_now();
         missing && supervisor->stop_requests == 0 && clock_now() - start < mpirun->options->host_timeout;
         doze(supervisor))
        missing = !mpirun_reaches(mpirun, shape.hosts.hosts, shape.hosts.count);
    for (int i = 0; missing && supervisor->stop_requests == 0 && i < shape.hosts.count; i++)
        if (!mpirun_reaches(mpirun, &shape.hosts.hosts[i], 1) &&
            hostlist_add(&lost, shape.hosts.hosts[i].name, 0, &err))
            log_warning("the host %s does not answer", shape.hosts.hosts[i].name);
    if (lost.count > 0 && roster_lose_hosts(&supervisor->roster, mpirun->options, &lost, &err))
        log_warning("going on without every replica that had a rank there; tinkerd scale can bring them back");
    else if (lost.count > 0)
        log_warning("cannot go on without: %s", err.message);
    hostlist_free(&lost);
    hostlist_free(&shape.hosts);
}

static enum exit_status supervise(struct supervisor *supervisor, const struct mpirun *mpirun)
{
    for (int failures = 0;;) {
        struct outcome outcome;
        struct error err;
        if (!run_job(supervisor, mpirun, &outcome, &err))
            return exit_with(&err);
        if (supervisor->before_resizing.job && outcome.served_seconds == 0 && outcome.phase != PHASE_RESIZING &&
            outcome.phase != PHASE_STOPPED && supervisor->stop_requests == 0) {
            undo_resizing(supervisor);
            continue;
        }
        roster_free(&supervisor->before_resizing);
        if (outcome.phase == PHASE_RESIZING && supervisor->stop_requests > 0)
            return EXIT_CLEAN;
        if (outcome.phase == PHASE_RESIZING) {
            resize(supervisor, mpirun->options);
            continue;
        }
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
        look_for_lost_hosts(supervisor, mpirun);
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
    return servers_lock >= 0 && store_lock(directory, STORE_LAUNCH_LOCK, err) >= 0;
}

/* In a Slurm job, each task that was asked for is a worker. The head reserves nothing. */
static bool size_first_job(struct options *options, struct job_shape *shape, struct error *err)
{
    const char *tasks = getenv("SLURM_NTASKS");
    if (!options->ranks && !options->hosts[0] && tasks)
        options->ranks = 1 + (int)strtol(tasks, NULL, 10);
    if (options->hosts[0] && !hostlist_parse(&shape->hosts, options->hosts, err))
        return fail_within(err, "--hosts");
    return sizing_ranks(options, &shape->hosts, &shape->ranks, err);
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

    struct supervisor supervisor = {.state_directory = options.state_directory, .first_job.sizes = "auto"};
    if (!size_first_job(&options, &supervisor.first_job, &err))
        return exit_with(&err);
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
    roster_collect(&supervisor.roster, options.state_directory); /* one that a killed launcher left is stale */
    roster_free(&supervisor.roster);
    return supervise(&supervisor, &mpirun);
}
