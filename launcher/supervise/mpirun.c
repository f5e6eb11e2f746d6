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

#define OWN_WORDS 32 /* the most that we add to the command line */
#define KILL_PATIENCE 30.0
#define ANSWER_PATIENCE 15.0

static pid_t spawn(const char *const *words, const struct scratch *scratch, struct error *err)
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
    setenv("TMPDIR", scratch->temporary, 1);
    setenv(SCRATCH_VARIABLE, scratch->shared_memory, 1);
    execvp(words[0], (char *const *)words);
    _exit(127);
}

static bool read_version(struct mpirun *mpirun, struct error *err)
{
    struct buffer output = {0};
    bool answered =
        process_capture((const char *[]){mpirun->options->mpirun, "--version", NULL}, ANSWER_PATIENCE, &output, err);
    const char *text = answered ? (char *)output.data : ""; /* such as "mpirun (Open MPI) 4.1.4" */
    const char *version = strstr(text, "(Open") ? strstr(text, ") ") : NULL;
    mpirun->major_version = version ? (int)strtol(version + 2, NULL, 10) : 0;
    buffer_free(&output);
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

static bool names_hosts(const char *word)
{
    static const char *const flags[] = {"H", "host", "hostfile", "machinefile"};
    for (size_t i = 0; word[0] == '-' && i < COUNT_OF(flags); i++)
        if (text_equal(word + strspn(word, "-"), flags[i]))
            return true;
    return false;
}

/* mpirun and its arguments, with room for `more` words after them. */
static const char **begin_command(const struct mpirun *mpirun, const struct job_shape *shape, size_t more,
                                  struct arena *arena, const char ***next, struct error *err)
{

    struct buffer hosts = {0};
    const char **words =
                   arena_new(arena, OWN_WORDS + count_words(mpirun->passed->to_mpirun) + more, sizeof *words, err),
               **word = words;
    char *ranks = arena_new(arena, 16, 1, err);
    const char *list =
        hostlist_format(&shape->hosts, true, &hosts, err) ? arena_copy_text(arena, (char *)hosts.data, err) : NULL;
    buffer_free(&hosts);
    if (!words || !ranks || !list)
        return NULL;
    text_format(ranks, 16, "%d", shape->ranks);
    *word++ = mpirun->options->mpirun;
    *word++ = "-n";
    *word++ = ranks;
    word = add_own_words(mpirun, word);
    if (list[0]) {
        *word++ = "-H";
        *word++ = list;
    }
    for (char **given = mpirun->passed->to_mpirun; *given; given++) {
        if (list[0] && names_hosts(*given) && given[1])
            given++;
        else
            *word++ = *given;
    }
    *next = word;
    return words;
}

pid_t mpirun_start(const struct mpirun *mpirun, const struct job_shape *shape, const struct scratch *scratch,
                   struct error *err)
{
    struct arena arena = {0};
    size_t to_server = count_words(mpirun->passed->to_server);
    const char **next, **words = begin_command(mpirun, shape, to_server, &arena, &next, err);
    pid_t child = -1;
    if (words) {
        *next++ = mpirun->self;
        *next++ = "--sizes";
        *next++ = shape->sizes;
        memcpy(next, mpirun->passed->to_server, to_server * sizeof *words);
        child = spawn(words, scratch, err);
    }
    arena_free(&arena);
    return child;
}

bool mpirun_reaches(const struct mpirun *mpirun, const struct listed_host *hosts, int count)
{
    struct job_shape shape = {.ranks = count};
    struct arena arena = {0};
    struct buffer output = {0};
    struct error ignored;
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = hostlist_add(&shape.hosts, hosts[i].name, 1, &ignored);
    const char **next, **words = ok ? begin_command(mpirun, &shape, 0, &arena, &next, &ignored) : NULL;
    if (words)
        memcpy(next, (const char *[]){"echo", "reached"}, 2 * sizeof *words);
    int answers = 0;
    if (words && process_capture(words, ANSWER_PATIENCE, &output, &ignored))
        for (const char *rest = (char *)output.data; (rest = strstr(rest, "reached\n")); rest++)
            answers++;
    mpirun_kill_all();
    buffer_free(&output);
    arena_free(&arena);
    hostlist_free(&shape.hosts);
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
