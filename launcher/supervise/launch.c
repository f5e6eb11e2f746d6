/* tinkerd launch: runs the job, and restarts it until the head reports that it stopped on purpose.
 *
 * The outcome comes from the phase file rather than from mpirun, whose exit status can be 0 after a host is lost,
 * and which may never exit at all. */
#include "base/clock.h"
#include "base/log.h"
#include "engine/store/store.h"
#include "launcher/placement/inventory.h"
#include "launcher/slurm.h"
#include "launcher/status_files.h"
#include "launcher/subcommands.h"
#include "launcher/supervise/first_job.h"
#include "launcher/supervise/job_layout.h"
#include "launcher/supervise/mpirun.h"

#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_NANOSECONDS 100000000
#define GRACE_SECONDS 3.0    /* how long mpirun gets to exit once the job has ended */
#define HEALTHY_SECONDS 60.0 /* a job that has served this long resets the count of failures */
#define FIRST_PAUSE 0.1      /* seconds before the first restart */

struct supervisor {
    const char *state_directory;
    sigset_t signals;  /* blocked, and received one at a time by wait_for_signal */
    int stop_requests; /* the first stops the job gracefully, and the second kills it */

    bool got_sigusr1; /* a stop request is passed to the job as SIGUSR1 if so, and otherwise as SIGUSR2 */

    struct job_spec first_job;                 /* as the command line describes it */
    struct job_layout layout, before_resizing; /* before_resizing is restored if the resized job cannot start */
};

struct outcome {
    enum phase phase;
    int wait_status;
    double served_seconds;
};

/* Waits until a signal arrives or a short time has passed, and counts the requests to stop. */
static void wait_for_signal(struct supervisor *supervisor)
{
    int number = sigtimedwait(&supervisor->signals, NULL, &(struct timespec){.tv_nsec = POLL_NANOSECONDS});
    supervisor->stop_requests += number > 0 && number != SIGCHLD;
    supervisor->got_sigusr1 = supervisor->got_sigusr1 || number == SIGUSR1;
}

/* Waits for the job to end, passing on any request to stop, and then kills whatever is left of the job. */
static struct outcome watch_job(struct supervisor *supervisor, pid_t mpirun)
{
    struct outcome outcome = {0};
    double serving_since = INFINITY, ended_at = INFINITY;
    bool stop_sent = false;
    while (waitpid(mpirun, &outcome.wait_status, WNOHANG) == 0 && clock_now() - ended_at < GRACE_SECONDS) {
        enum phase phase = status_files_read_phase(supervisor->state_directory);
        if (phase == PHASE_SERVING)
            serving_since = fmin(serving_since, clock_now());
        /* A head that was killed writes no phase, but its lock on the state directory is released. */
        if (phase > PHASE_SERVING ||
            (phase == PHASE_SERVING && store_lock_is_free(supervisor->state_directory, STORE_SERVER_LOCK, 0)))
            ended_at = fmin(ended_at, clock_now());
        if (supervisor->stop_requests > 1 || (supervisor->stop_requests > 0 && phase < PHASE_SERVING)) {
            kill(mpirun, SIGTERM);
            ended_at = fmin(ended_at, clock_now());
        } else if (supervisor->stop_requests > 0 && !stop_sent) {
            log_info("asking the server to stop; interrupt again to kill it");
            stop_sent = kill(mpirun, supervisor->got_sigusr1 ? SIGUSR1 : SIGUSR2) == 0;
        }
        wait_for_signal(supervisor);
    }
    mpirun_kill_all();
    outcome.phase = status_files_read_phase(supervisor->state_directory);
    outcome.served_seconds = fmax(clock_now() - serving_since, 0);
    return outcome;
}

static bool describe_job(const struct supervisor *supervisor, const struct options *options, struct job_spec *spec,
                         struct error *err)
{
    if (!job_layout_describe(&supervisor->layout, options, &spec->hosts, spec->sizes, sizeof spec->sizes, err))
        return false;
    for (int i = 0; i < spec->hosts.count; i++)
        spec->ranks += spec->hosts.hosts[i].ranks;
    return true;
}

static bool run_job(struct supervisor *supervisor, const struct mpirun *mpirun, struct outcome *outcome,
                    struct error *err)
{
    struct job_spec resized = {0}, *spec = supervisor->layout.changed ? &resized : &supervisor->first_job;
    job_layout_format_stages(&supervisor->layout, spec->kept_stages, sizeof spec->kept_stages);
    struct temp_dirs dirs;
    pid_t child = -1;
    if ((!supervisor->layout.changed || describe_job(supervisor, mpirun->options, &resized, err)) &&
        temp_dirs_create(&dirs, err)) {
        status_files_write_phase(supervisor->state_directory, PHASE_UNKNOWN);
        child = mpirun_start(mpirun, spec, &dirs, err);
        if (child > 0)
            *outcome = watch_job(supervisor, child);
        temp_dirs_remove(&dirs);
        job_layout_load(&supervisor->layout, supervisor->state_directory);
    }
    hostlist_free(&resized.hosts);
    return child > 0;
}

/* Returns the hosts that the layout does not use to Slurm. The launcher's own host is kept, because the batch script
 * runs there. */
static void shrink_allocation(struct supervisor *supervisor, const struct options *options)
{
    struct job_spec spec = {0};
    struct error ignored;
    char own_name[HOST_NAME_SIZE] = "";
    inventory_own_name(own_name);
    if (describe_job(supervisor, options, &spec, &ignored) && hostlist_add(&spec.hosts, own_name, 0, &ignored) &&
        slurm_shrink(&spec.hosts)) {
        job_layout_forget_released(&supervisor->layout);
        job_layout_free(&supervisor->before_resizing);
        hostlist_free(&supervisor->first_job.hosts);
    }
    hostlist_free(&spec.hosts);
}

static void undo_resizing(struct supervisor *supervisor)
{
    log_warning("the job cannot start at its new size; going back to the old one");
    job_layout_free(&supervisor->layout);
    supervisor->layout = supervisor->before_resizing;
    supervisor->before_resizing = (struct job_layout){0};
    memset(supervisor->layout.ceilings, 0,
           sizeof supervisor->layout.ceilings); /* or the job would ask to grow again at once, and fail again */
}

static void resize(struct supervisor *supervisor, const struct options *options)
{
    struct error err;
    supervisor->before_resizing = job_layout_copy(&supervisor->layout);
    if (job_layout_apply_resize(&supervisor->layout, &supervisor->first_job.hosts, &err)) {
        shrink_allocation(supervisor, options);
    } else {
        log_error("%s", err.message);
        undo_resizing(supervisor);
    }
}

/* After a failure, waits up to --host-timeout for all of the job's hosts to answer, and then removes those that do
 * not from the layout. */
static void look_for_lost_hosts(struct supervisor *supervisor, const struct mpirun *mpirun)
{
    struct job_spec spec = {0};
    struct hostlist lost = {0};
    struct error err;
    bool missing =
        supervisor->layout.job && describe_job(supervisor, mpirun->options, &spec, &err) && spec.hosts.count > 1;
    for (double start = clock_now();
         missing && supervisor->stop_requests == 0 && clock_now() - start < mpirun->options->host_timeout;
         wait_for_signal(supervisor))
        missing = !mpirun_can_reach(mpirun, spec.hosts.hosts, spec.hosts.count);
    for (int i = 0; missing && supervisor->stop_requests == 0 && i < spec.hosts.count; i++)
        if (!mpirun_can_reach(mpirun, &spec.hosts.hosts[i], 1) &&
            hostlist_add(&lost, spec.hosts.hosts[i].name, 0, &err))
            log_warning("the host %s does not answer", spec.hosts.hosts[i].name);
    if (lost.count > 0 && job_layout_remove_hosts(&supervisor->layout, mpirun->options, &lost, &err))
        log_warning("going on without every replica that had a rank there; tinkerd scale can bring them back");
    else if (lost.count > 0)
        log_warning("cannot go on without: %s", err.message);
    hostlist_free(&lost);
    hostlist_free(&spec.hosts);
}

static enum exit_status supervise(struct supervisor *supervisor, const struct mpirun *mpirun)
{
    for (int failures = 0;;) {
        struct outcome outcome;
        struct error err;
        if (!run_job(supervisor, mpirun, &outcome, &err))
            return exit_status_report(&err);
        if (supervisor->before_resizing.job && outcome.served_seconds == 0 && outcome.phase != PHASE_RESIZING &&
            outcome.phase != PHASE_STOPPED && supervisor->stop_requests == 0) {
            undo_resizing(supervisor);
            continue;
        }
        job_layout_free(&supervisor->before_resizing);
        if (outcome.phase == PHASE_RESIZING && supervisor->stop_requests > 0)
            return EXIT_CLEAN;
        if (outcome.phase == PHASE_RESIZING) {
            resize(supervisor, mpirun->options);
            continue;
        }
        /* A head that finds a usage error before it has locked the state directory cannot write the phase, so only
         * mpirun's exit status shows the error. */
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
            wait_for_signal(supervisor);
        look_for_lost_hosts(supervisor, mpirun);
        if (supervisor->stop_requests > 0)
            return EXIT_CLEAN;
    }
}

/* Checks that no server has the state directory, and takes the launcher's own lock. That lock covers the gaps
 * between jobs, and is held until the launcher exits. */
static bool lock_directory(const char *directory, struct error *err)
{
    int server_lock = store_lock(directory, STORE_SERVER_LOCK, err);
    if (server_lock >= 0)
        close(server_lock);
    return server_lock >= 0 && store_lock(directory, STORE_LAUNCH_LOCK, err) >= 0;
}

enum exit_status subcommand_launch(char **args)
{
    static struct options options;
    struct error err;
    size_t count = 0;
    while (args[count])
        count++;
    char *server_args[count + 1];
    struct forwarded_args forwarded = {.server_args = server_args};
    if (!options_parse(SUBCOMMAND_LAUNCH, args, &options, &forwarded, &err))
        return exit_status_report(&err);
    if (options_print_if_asked(SUBCOMMAND_LAUNCH, &options))
        return EXIT_CLEAN;

    struct supervisor supervisor = {.state_directory = options.state_directory, .first_job.sizes = "auto"};
    static const int signals[] = {SIGCHLD, SIGINT, SIGTERM, SIGUSR1};
    sigemptyset(&supervisor.signals);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaddset(&supervisor.signals, signals[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not under nohup */
        sigaddset(&supervisor.signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &supervisor.signals, NULL);

    struct mpirun mpirun;
    if (!first_job_size(&options, &forwarded, &supervisor.first_job, &err) ||
        !lock_directory(options.state_directory, &err) || !mpirun_prepare(&mpirun, &options, &forwarded, &err))
        return exit_status_report(&err);
    job_layout_load(&supervisor.layout, options.state_directory); /* discard a layout that a killed launcher left */
    job_layout_free(&supervisor.layout);
    return supervise(&supervisor, &mpirun);
}
