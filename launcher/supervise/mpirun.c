#include "launcher/supervise/mpirun.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"

#define OWN_WORDS 32 /* the most that we add to the command line */
#define KILL_PATIENCE 30.0

/* `output` replaces standard output, unless it is -1. */
static pid_t spawn(const char *const *words, const struct scratch *scratch, int output, struct error *err)
{
    pid_t child = fork();
    if (child < 0)
        error_set_errno(err, "cannot start %s", words[0]);
    if (child != 0)
        return child;

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (output >= 0)
        dup2(output, STDOUT_FILENO);
    if (scratch) {
        setenv("TMPDIR", scratch->temporary, 1);
        setenv(SCRATCH_VARIABLE, scratch->shared_memory, 1);
    }
    execvp(words[0], (char *const *)words);
    _exit(127);
}

static bool read_version(struct mpirun *mpirun, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, "cannot make a pipe");
    pid_t child = spawn((const char *[]){mpirun->options->mpirun, "--version", NULL}, NULL, ends[1], err);
    close(ends[1]);
    char text[4096] = ""; /* such as "mpirun (Open MPI) 4.1.4" */
    for (ssize_t size = 0, more; (more = read(ends[0], text + size, sizeof text - 1 - (size_t)size)) > 0;)
        size += more;
    close(ends[0]);
    if (child < 0)
        return false;
    waitpid(child, NULL, 0);
    const char *version = strstr(text, "(Open") ? strstr(text, ") ") : NULL;
    mpirun->major_version = version ? (int)strtol(version + 2, NULL, 10) : 0;
    return mpirun->major_version >= 4 ||
           fail(err, ERROR_USER, "%s is missing, or is not that of Open MPI 4 or later (see --mpirun)",
                mpirun->options->mpirun);
}

bool mpirun_prepare(struct mpirun *mpirun, const struct options *options, const struct passed_words *passed,
                    struct error *err)
{
    *mpirun = (struct mpirun){.options = options, .passed = passed};
    if (!realpath("/proc/self/exe", mpirun->self) || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return fail_errno(err, "cannot supervise processes here");
    /* Whoever runs this as root has decided to. */
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 0);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 0);
    return read_version(mpirun, err);
}

static size_t count_words(char *const *words)
{
    size_t count = 0;
    while (words[count])
        count++;
    return count;
}

static bool mentions(char *const *words, const char *part)
{
    while (*words && !strstr(*words, part))
        words++;
    return *words != NULL;
}

/* mpirun refuses a setting that is given twice, so each of ours gives way to the user's. */
static const char **add_own_words(const struct mpirun *mpirun, const char **next)
{
    char *const *given = mpirun->passed->to_mpirun;
    if (!mentions(given, "bind-to")) { /* the workers place themselves */
        *next++ = "--bind-to";
        *next++ = "none";
    }
    if (!mentions(given, "oversubscribe") && !mentions(given, "OVERSUBSCRIBE")) /* the head needs no core */
        *next++ = "--oversubscribe";

    /* Otherwise the daemons on the far side of a cut link linger for eight minutes. */
    static const char *const keepalive[][2] = {
        {"oob_tcp_keepalive_time", "30"}, {"oob_tcp_keepalive_intvl", "10"}, {"oob_tcp_keepalive_probes", "6"}};
    for (size_t i = 0; i < COUNT_OF(keepalive); i++) {
        if (mentions(given, keepalive[i][0]))
            continue;
        *next++ = mpirun->major_version >= 5 ? "--prtemca" : "--mca";
        *next++ = keepalive[i][0];
        *next++ = keepalive[i][1];
    }
    return next;
}

pid_t mpirun_start(const struct mpirun *mpirun, const struct scratch *scratch, struct error *err)
{
    size_t to_mpirun = count_words(mpirun->passed->to_mpirun), to_server = count_words(mpirun->passed->to_server);
    const char **words = memory_new(OWN_WORDS + to_mpirun + to_server, sizeof *words, err), **next = words;
    if (!words)
        return -1;
    char ranks[16];
    text_format(ranks, sizeof ranks, "%d", mpirun->options->ranks);
    *next++ = mpirun->options->mpirun;
    *next++ = "-n";
    *next++ = ranks;
    next = add_own_words(mpirun, next);
    next = mempcpy(next, mpirun->passed->to_mpirun, to_mpirun * sizeof *words);
    *next++ = mpirun->self;
    memcpy(next, mpirun->passed->to_server, to_server * sizeof *words);
    pid_t child = spawn(words, scratch, -1, err);
    free(words);
    return child;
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

/* Killing a child makes its children ours, so this goes on until there are none. */
void mpirun_kill_all(void)
{
    for (double start = clock_now(); clock_now() - start < KILL_PATIENCE; clock_sleep(0.01)) {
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
