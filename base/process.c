#include "base/process.h"

#include "base/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

/* Starts the program in a process group of its own, with no signal blocked. Returns 0 or an errno value. */
static int spawn(const char *const *argv, int output, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    bool ready = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) == 0 &&
                 posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) == 0 &&
                 posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO) == 0;
    int code = ready ? posix_spawnp(child, argv[0], &actions, &attributes, (char *const *)argv, environ) : ENOMEM;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return code;
}

static bool read_to_end(int input, double deadline, struct buffer *out, struct error *err)
{
    while (clock_now() < deadline) {
        char chunk[4096];
        if (poll(&(struct pollfd){input, POLLIN}, 1, 100) <= 0)
            continue;
        ssize_t size = read(input, chunk, sizeof chunk);
        if (size <= 0 || !buffer_append(out, chunk, (size_t)size, err))
            return size <= 0;
    }
    return fail(err, ERROR_SERVER, "it did not finish in time");
}

bool process_capture(const char *const *argv, double seconds, struct buffer *out, struct error *err)
{
    int ends[2], status = 0;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, "cannot make a pipe");
    pid_t child = 0;
    int code = spawn(argv, ends[1], &child);
    close(ends[1]);
    bool finished = code == 0 && read_to_end(ends[0], clock_now() + seconds, out, err) && buffer_terminate(out, err);
    close(ends[0]);
    errno = code;
    if (code != 0)
        return fail_errno(err, "cannot run %s", argv[0]);
    if (!finished)
        kill(-child, SIGKILL);
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return finished ? status == 0 || fail(err, ERROR_SERVER, "%s failed: %.300s", argv[0], (char *)out->data)
                    : fail_within(err, "%s", argv[0]);
}
