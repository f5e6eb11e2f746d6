/* Preloaded into a server, this library injects faults. It can fail a write, a sync, a rename or an allocation, pause a
 * thread after a write, and kill a rank that receives certain tokens. faults.py builds it, and controls it through a
 * shared file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ORIGINAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

enum { KILL = 0, HOLD = -1 };

static struct control {
    atomic_int countdown; /* operations until the fault; 0 for none */
    int error;            /* an errno, KILL or HOLD */
    int lasting;          /* if set, every operation after the first failure fails too */
    atomic_int hits;
    int tolerates_poison;
    char only[32];    /* only operations whose description contains this text are counted */
    char victim[112]; /* the description of the first operation that failed */
} * control;
static const char *directory;
static _Thread_local bool to_be_held;

__attribute__((constructor)) static void map_control(void)
{
    const char *path = getenv("FAULT_CONTROL");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    directory = getenv("FAULT_DIRECTORY");
    if (file >= 0 && directory)
        control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static bool is_victim(const char *description)
{
    bool first = control->countdown > 0 && strstr(description, control->only) && --control->countdown == 0;
    if (!first && !(control->lasting && control->hits > 0))
        return false;
    if (first)
        snprintf(control->victim, sizeof control->victim, "%s", description);
    control->hits++;
    if (control->error == KILL)
        kill(getpid(), SIGKILL);
    to_be_held = control->error == HOLD;
    errno = control->error;
    return !to_be_held;
}

static bool fails_on(const char *operation, const char *path)
{
    if (!control || strncmp(path, directory, strlen(directory)) != 0)
        return false;
    char description[sizeof control->victim];
    snprintf(description, sizeof description, "%s %.90s", operation, path + strlen(directory));
    return is_victim(description);
}

/* Allocations are counted only if `only` asks for them. Their description names the program or library that called. */
static bool allocation_fails(void *caller)
{
    Dl_info module;
    if (!control || control->countdown <= 0 || strncmp(control->only, "allocate", strlen("allocate")) != 0 ||
        !dladdr(caller, &module))
        return false;
    char description[sizeof control->victim];
    snprintf(description, sizeof description, "allocate %.60s", basename(module.dli_fname));
    return is_victim(description);
}

static bool fails(const char *operation, int file)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && fails_on(operation, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */
ssize_t write(int file, const void *data, size_t size)
{
    return fails("write", file) ? -1 : ORIGINAL(write)(file, data, size);
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset)
{
    return fails("write", file) ? -1 : ORIGINAL(pwrite64)(file, data, size, offset);
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset)
{
    return pwrite64(file, data, size, offset);
}

int fsync(int file)
{
    return fails("sync", file) ? -1 : ORIGINAL(fsync)(file);
}

int fdatasync(int file)
{
    return fails("sync", file) ? -1 : ORIGINAL(fdatasync)(file);
}

int rename(const char *from, const char *to)
{
    return fails_on("rename", from) ? -1 : ORIGINAL(rename)(from, to);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): dlsym would itself allocate */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
/* NOLINTEND(bugprone-reserved-identifier) */

void *malloc(size_t size)
{
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_calloc(count, size);
}

void *realloc(void *memory, size_t size)
{
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_realloc(memory, size);
}

/* After a HOLD fault, pauses the thread when it next unlocks one of tinkerd's mutexes, until the test clears the
 * fault. */
int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    static __typeof__(pthread_mutex_unlock) *_Atomic unlock;
    if (!unlock)
        unlock = ORIGINAL(pthread_mutex_unlock);
    int code = unlock(mutex);
    Dl_info caller;
    if (to_be_held && dladdr(__builtin_return_address(0), &caller) && !strstr(caller.dli_fname, "sqlite")) {
        to_be_held = false;
        while (control->hits > 0)
            usleep(1000);
    }
    return code;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* These are declared here so that the library builds without mpi.h. Open MPI's handles are pointers. */
int MPI_Imrecv(void *data, int size, void *type, void *message, void *request);
int MPI_Wait(void *request, void *status);

int MPI_Imrecv(void *data, int size, void *type, void *message, void *request)
{
    static const int32_t poison[] = {13, 113, 213, 113, 13};
    int code = ORIGINAL(MPI_Imrecv)(data, size, type, message, request);
    ORIGINAL(MPI_Wait)(request, NULL);
    if (size > 0 && !(control && control->tolerates_poison) && memmem(data, (size_t)size, poison, sizeof poison))
        kill(getpid(), SIGKILL);
    return code;
}
