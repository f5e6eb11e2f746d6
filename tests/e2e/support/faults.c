/* Preloaded into a server, this fails its writes, syncs and renames on request, holds a thread up after it has written,
 * and has a certain input kill it. faults.py builds it and gives the orders. */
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

static struct orders {
    atomic_int countdown; /* operations until the fault; 0 for none */
    int error;            /* an errno, or one of the above */
    int lasting;          /* every operation after the first to fail does so too */
    atomic_int hits;
    char only[32];    /* operations count only if this is part of their description */
    char victim[112]; /* the first operation to fail */
} * orders;
static const char *directory;
static _Thread_local bool to_be_held;

__attribute__((constructor)) static void map_orders(void)
{
    const char *path = getenv("FAULT_ORDERS");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    directory = getenv("FAULT_DIRECTORY");
    if (file >= 0 && directory)
        orders = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static bool fails_on(const char *operation, const char *path)
{
    if (!orders || strncmp(path, directory, strlen(directory)) != 0)
        return false;
    char description[sizeof orders->victim];
    snprintf(description, sizeof description, "%s %.90s", operation, path + strlen(directory));
    bool first = orders->countdown > 0 && strstr(description, orders->only) && --orders->countdown == 0;
    if (!first && !(orders->lasting && orders->hits > 0))
        return false;
    if (first)
        memcpy(orders->victim, description, sizeof description);
    orders->hits++;
    if (orders->error == KILL)
        kill(getpid(), SIGKILL);
    to_be_held = orders->error == HOLD;
    errno = orders->error;
    return !to_be_held;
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

/* Holds the thread, until the orders are cleared, where it lets go of the database. */
int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    static __typeof__(pthread_mutex_unlock) *_Atomic unlock;
    if (!unlock)
        unlock = ORIGINAL(pthread_mutex_unlock);
    int code = unlock(mutex);
    Dl_info caller;
    if (to_be_held && dladdr(__builtin_return_address(0), &caller) && !strstr(caller.dli_fname, "sqlite")) {
        to_be_held = false;
        while (orders->hits > 0)
            usleep(1000);
    }
    return code;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* Open MPI's handles are pointers. */
int MPI_Imrecv(void *data, int size, void *type, void *message, void *request);
int MPI_Wait(void *request, void *status);

int MPI_Imrecv(void *data, int size, void *type, void *message, void *request)
{
    static const int32_t poison[] = {13, 113, 213, 113, 13};
    int code = ORIGINAL(MPI_Imrecv)(data, size, type, message, request);
    ORIGINAL(MPI_Wait)(request, NULL);
    if (size > 0 && memmem(data, (size_t)size, poison, sizeof poison))
        kill(getpid(), SIGKILL);
    return code;
}
