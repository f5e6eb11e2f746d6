#include "launcher/supervise/mpirun.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/process.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_OWN_ARGS 32     /* the most arguments that tinkerd adds to mpirun's command line */
#define KILL_TIMEOUT 30.0   /* seconds for killed processes to exit */
#define ANSWER_TIMEOUT 15.0 /* seconds for mpirun to print its version or to reach the hosts */

static pid_t spawn(const char *const *args, const struct temp_dirs *dirs, struct error *err)
{
    pid_t child = fork();
    if (child < 0)
        error_set_errno(err, "cannot start %s", args[0]);
    if (child != 0)
        return child;

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    setenv("TMPDIR", dirs->temporary, 1);
    setenv(SHARED_MEMORY_VARIABLE, dirs->shared_memory, 1);
    execvp(args[0], (char *const *)args);
    _exit(127);
}

static bool read_version(struct mpirun *mpirun, struct error *err)
{
    struct buffer output = {0};
    bool answered =
        process_capture((const char *[]){mpirun->options->mpirun, "--version", NULL}, ANSWER_TIMEOUT, &output, err);
    const char *text = answered ? (char *)output.data : ""; /* such as "mpirun (Open MPI) 4.1.4" */
    const char *version = strstr(text, "(Open") ? strstr(text, ") ") : NULL;
    mpirun->major_version = version ? (int)strtol(version + 2, NULL, 10) : 0;
    buffer_free(&output);
    return mpirun->major_version >= 4 ||
           fail(err, ERROR_USER, "%s is missing, or is not that of Open MPI 4 or later (see --mpirun)",
                mpirun->options->mpirun);
}

bool mpirun_prepare(struct mpirun *mpirun, const struct options *options, const struct forwarded_args *forwarded,
                    struct error *err)
{
    *mpirun = (struct mpirun){.options = options, .forwarded = forwarded};
    if (!realpath("/proc/self/exe", mpirun->self) || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return fail_errno(err, "cannot supervise processes here");
    /* Open MPI refuses to run as root by default, but a user who starts tinkerd as root has chosen to. */
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 0);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 0);
    return read_version(mpirun, err);
}

static size_t count_args(char *const *args)
{
    size_t count = 0;
    while (args[count])
        count++;
    return count;
}

static bool any_arg_contains(char *const *args, const char *part)
{
    while (*args && !strstr(*args, part))
        args++;
    return *args != NULL;
}

/* Appends tinkerd's default mpirun settings. mpirun refuses a setting that is given twice, so each is left out if
 * the user gave it. */
static const char **add_own_args(const struct mpirun *mpirun, const char **next)
{
    char *const *given = mpirun->forwarded->mpirun_args;
    if (!any_arg_contains(given, "bind-to")) { /* the workers bind themselves */
        *next++ = "--bind-to";
        *next++ = "none";
    }
    if (!any_arg_contains(given, "oversubscribe") &&
        !any_arg_contains(given, "OVERSUBSCRIBE")) /* the head needs no core */
        *next++ = "--oversubscribe";

    /* Without these settings, the daemons on the far side of a broken network link linger for eight minutes. */
    static const char *const keepalive[][2] = {
        {"oob_tcp_keepalive_time", "30"}, {"oob_tcp_keepalive_intvl", "10"}, {"oob_tcp_keepalive_probes", "6"}};
    for (size_t i = 0; i < COUNT_OF(keepalive); i++) {
        if (any_arg_contains(given, keepalive[i][0]))
            continue;
        *next++ = mpirun->major_version >= 5 ? "--prtemca" : "--mca";
        *next++ = keepalive[i][0];
        *next++ = keepalive[i][1];
    }
    return next;
}

static bool is_host_flag(const char *arg)
{
    static const char *const flags[] = {"H", "host", "hostfile", "machinefile"};
    for (size_t i = 0; arg[0] == '-' && i < COUNT_OF(flags); i++)
        if (text_equal(arg + strspn(arg, "-"), flags[i]))
            return true;
    return false;
}

bool mpirun_args_name_hosts(const struct forwarded_args *forwarded)
{
    char *const *arg = forwarded->mpirun_args;
    while (*arg && !is_host_flag(*arg))
        arg++;
    return *arg != NULL;
}

/* Builds mpirun's command line up to the program to run, with room for `more` further arguments, and points `next`
 * at the first of those. The hosts of `spec`, if it has any, replace those in the user's arguments. */
static const char **begin_command(const struct mpirun *mpirun, const struct job_spec *spec, size_t more,
                                  struct arena *arena, const char ***next, struct error *err)
{
    struct buffer hosts = {0};
    const char **args = arena_new(arena, MAX_OWN_ARGS + count_args(mpirun->forwarded->mpirun_args) + more, sizeof *args,
                                  err),
               **arg = args;
    char *ranks = arena_new(arena, 16, 1, err);
    const char *list =
        hostlist_format(&spec->hosts, true, &hosts, err) ? arena_copy_text(arena, (char *)hosts.data, err) : NULL;
    buffer_free(&hosts);
    if (!args || !ranks || !list)
        return NULL;
    text_format(ranks, 16, "%d", spec->ranks);
    *arg++ = mpirun->options->mpirun;
    *arg++ = "-n";
    *arg++ = ranks;
    arg = add_own_args(mpirun, arg);
    if (list[0]) {
        *arg++ = "-H";
        *arg++ = list;
    }
    for (char **given = mpirun->forwarded->mpirun_args; *given; given++) {
        if (list[0] && is_host_flag(*given) && given[1])
            given++;
        else
            *arg++ = *given;
    }
    *next = arg;
    return args;
}

pid_t mpirun_start(const struct mpirun *mpirun, const struct job_spec *spec, const struct temp_dirs *dirs,
                   struct error *err)
{
    struct arena arena = {0};
    size_t server_args = count_args(mpirun->forwarded->server_args);
    const char **next, **args = begin_command(mpirun, spec, server_args, &arena, &next, err);
    pid_t child = -1;
    if (args) {
        *next++ = mpirun->self;
        *next++ = "--sizes";
        *next++ = spec->sizes;
        if (spec->kept_stages[0]) {
            *next++ = "--kept-stages";
            *next++ = spec->kept_stages;
        }
        memcpy(next, mpirun->forwarded->server_args, server_args * sizeof *args);
        child = spawn(args, dirs, err);
    }
    arena_free(&arena);
    return child;
}

bool mpirun_can_reach(const struct mpirun *mpirun, const struct listed_host *hosts, int count)
{
    struct job_spec spec = {.ranks = count};
    struct arena arena = {0};
    struct buffer output = {0};
    struct error ignored;
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = hostlist_add(&spec.hosts, hosts[i].name, 1, &ignored);
    const char **next, **args = ok ? begin_command(mpirun, &spec, 0, &arena, &next, &ignored) : NULL;
    if (args)
        memcpy(next, (const char *[]){"echo", "reached"}, 2 * sizeof *args);
    int answers = 0;
    if (args && process_capture(args, ANSWER_TIMEOUT, &output, &ignored))
        for (const char *rest = (char *)output.data; (rest = strstr(rest, "reached\n")); rest++)
            answers++;
    mpirun_kill_all();
    buffer_free(&output);
    arena_free(&arena);
    hostlist_free(&spec.hosts);
    return answers == count;
}

static bool is_our_child(pid_t process)
{
    char path[64];
    struct buffer status = {0};
    struct error ignored;
    text_format(path, sizeof path, "/proc/%d/status", process);
    const char *line = file_read(path, &status, &ignored) ? strstr((char *)status.data, "\nPPid:") : NULL;
    bool ours = line && strtol(line + strlen("\nPPid:"), NULL, 10) == getpid();
    buffer_free(&status);
    return ours;
}

/* The children of a killed child become children of this process, so the loop repeats until there are none. */
void mpirun_kill_all(void)
{
    for (double start = clock_now(); clock_now() - start < KILL_TIMEOUT; clock_sleep(0.01)) {
        pid_t reaped;
        while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0)
            continue;
        if (reaped < 0 && errno == ECHILD)
            return;
        DIR *processes = opendir("/proc");
        for (struct dirent *entry; processes && (entry = readdir(processes));) {
            pid_t process = (pid_t)strtol(entry->d_name, NULL, 10);
            if (process > 0 && is_our_child(process))
                kill(process, SIGKILL);
        }
        if (processes)
            closedir(processes);
    }
    log_warning("some processes of the job will not die");
}
