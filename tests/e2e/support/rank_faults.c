/* Preloaded into a server, this library troubles one rank: it refuses the rank large buffers, or stalls it in a library
 * call. It also notes the largest MPI message of any rank. rank_faults.py builds it, and controls it through a shared
 * file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define LARGE_SIZE (1 << 20)
#define ORIGINAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static struct control {
    int rank;
    int refused_size; /* realloc fails from this many bytes on; 0 for never */
    int microseconds; /* how long each stall lasts; 0 for one that never ends, and happens once */
    atomic_int hits, largest_message;
    char function[32]; /* the function that stalls */
    char thread[16];   /* the name of the threads in which faults happen; empty for the main thread */
} * control;
static int own_rank;

__attribute__((constructor)) static void map_control(void)
{
    const char *path = getenv("RANK_FAULT_CONTROL"), *rank = getenv("OMPI_COMM_WORLD_RANK");
    int file = path && rank ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return;
    own_rank = (int)strtol(rank, NULL, 10);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static bool is_victim(void)
{
    char thread[16] = "";
    if (gettid() != getpid())
        prctl(PR_GET_NAME, thread);
    return control->rank == own_rank && strcmp(thread, control->thread) == 0;
}

static bool is_troubled(const char *function)
{
    return control && strcmp(function, control->function) == 0 && is_victim();
}

static void stall(const char *function)
{
    if (!is_troubled(function))
        return;
    bool first = control->hits++ == 0;
    if (control->microseconds > 0)
        usleep((useconds_t)control->microseconds);
    while (control->microseconds == 0 && first)
        pause();
}

/* These are declared here so that the library builds without mpi.h. Open MPI's handles are pointers. */
int MPI_Isend(const void *data, int size, void *type, int rank, int tag, void *communicator, void *request);
int MPI_Irecv(void *data, int size, void *type, int rank, int tag, void *communicator, void *request);
int MPI_Imrecv(void *data, int size, void *type, void *message, void *request);
int MPI_Ialltoallv(const void *from, const int *sizes, const int *offsets, void *type, void *to, const int *to_sizes,
                   const int *to_offsets, void *to_type, void *communicator, void *request);
int MPI_Test(void *request, int *done, void *status);
void *__libc_realloc(void *memory, size_t size); /* NOLINT: glibc's own, since dlsym may allocate */
void *__libc_calloc(size_t count, size_t size);  /* NOLINT: likewise */

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */
void *realloc(void *memory, size_t size)
{
    if (!control || control->refused_size == 0 || size < (size_t)control->refused_size || !is_victim())
        return __libc_realloc(memory, size);
    control->hits++;
    errno = ENOMEM;
    return NULL;
}

/* With the function "calloc", large allocations fail. */
void *calloc(size_t count, size_t size)
{
    if (count * size < LARGE_SIZE || !is_troubled("calloc"))
        return __libc_calloc(count, size);
    control->hits++;
    errno = ENOMEM;
    return NULL;
}

/* With the function "fread", the second large read waits until the fault is cleared. */
size_t fread(void *data, size_t size, size_t count, FILE *file)
{
    if (count * size >= LARGE_SIZE && is_troubled("fread") && control->hits++ > 0)
        while (is_troubled("fread"))
            usleep(10000);
    return ORIGINAL(fread)(data, size, count, file);
}

/* The CPU's attention kernel calls this for each query of a training pass. */
float logf(float x)
{
    stall("logf");
    return ORIGINAL(logf)(x);
}

ssize_t write(int file, const void *data, size_t size)
{
    stall("write");
    return ORIGINAL(write)(file, data, size);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

int MPI_Isend(const void *data, int size, void *type, int rank, int tag, void *communicator, void *request)
{
    for (int largest = control ? control->largest_message : size; largest < size;)
        if (atomic_compare_exchange_weak(&control->largest_message, &largest, size))
            break;
    stall("MPI_Isend");
    return ORIGINAL(MPI_Isend)(data, size, type, rank, tag, communicator, request);
}

int MPI_Irecv(void *data, int size, void *type, int rank, int tag, void *communicator, void *request)
{
    stall("MPI_Irecv");
    return ORIGINAL(MPI_Irecv)(data, size, type, rank, tag, communicator, request);
}

int MPI_Imrecv(void *data, int size, void *type, void *message, void *request)
{
    stall("MPI_Imrecv");
    return ORIGINAL(MPI_Imrecv)(data, size, type, message, request);
}

int MPI_Ialltoallv(const void *from, const int *sizes, const int *offsets, void *type, void *to, const int *to_sizes,
                   const int *to_offsets, void *to_type, void *communicator, void *request)
{
    stall("MPI_Ialltoallv");
    return ORIGINAL(MPI_Ialltoallv)(from, sizes, offsets, type, to, to_sizes, to_offsets, to_type, communicator,
                                    request);
}

/* With the function "requests", no request of the victim ever completes, though each call returns. */
int MPI_Test(void *request, int *done, void *status)
{
    if (is_troubled("requests")) {
        control->hits++;
        return *done = 0;
    }
    stall("MPI_Test");
    return ORIGINAL(MPI_Test)(request, done, status);
}
