#include "collectives/world.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "collectives/internal.h"

void world_fail(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_error("%s", text);
    _exit(EXIT_FAILURE);
}

void mpi_wait(MPI_Request *request)
{
    double start = clock_now();
    int done = 0;
    for (MPI_Test(request, &done, MPI_STATUS_IGNORE); !done; MPI_Test(request, &done, MPI_STATUS_IGNORE))
        clock_back_off(start);
}

int mpi_count(size_t size)
{
    if (size > INT_MAX)
        world_fail("a message of %zu bytes is too large for MPI", size);
    return (int)size;
}

static struct communicator *wrap(MPI_Comm mpi)
{
    if (mpi == MPI_COMM_NULL)
        return NULL;
    struct communicator made = {.mpi = mpi};
    MPI_Comm_rank(mpi, &made.rank);
    MPI_Comm_size(mpi, &made.size);
    struct error err;
    size_t size = (size_t)made.size;
    struct communicator *communicator = memory_new(1, sizeof made, &err);
    made.parts = memory_new(SUM_CHUNK + size, sizeof *made.parts, &err);
    made.counts = memory_new(2 * size, sizeof *made.counts, &err);
    made.offsets = memory_new(2 * size, sizeof *made.offsets, &err);
    if (!communicator || !made.parts || !made.counts || !made.offsets)
        world_fail("%s", err.message);
    *communicator = made;
    return communicator;
}

/* A launcher that this MPI cannot talk to starts N unrelated jobs of one rank each. Only its variables show it. */
static bool check_launcher(int size, struct error *err)
{
    static const struct {
        const char *size_variable, *advice;
    } launchers[] = {
        {"OMPI_COMM_WORLD_SIZE", "use the mpirun of the MPI installation that tinkerd was built with"},
        {"PMI_SIZE", "use Open MPI's mpirun, or srun --mpi=pmix"},
        {"SLURM_STEP_NUM_TASKS", "use srun --mpi=pmix, or mpirun"},
    };
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        const char *value = getenv(launchers[i].size_variable);
        if (value)
            return size > 1 || strtol(value, NULL, 10) <= 1 ||
                   fail(err, ERROR_USER, "%s copies were started that MPI has not joined into one job: %s", value,
                        launchers[i].advice);
    }
    return true;
}

struct communicator *world_join(struct error *err)
{
    /* On its own, Open MPI 4 would start a helper daemon, and fail where there is no ssh. */
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    int granted = 0, size = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &granted);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    bool ok = granted == MPI_THREAD_MULTIPLE ||
              fail(err, ERROR_SERVER, "this MPI library does not support MPI_THREAD_MULTIPLE");
    if (!ok || !check_launcher(size, err)) {
        MPI_Finalize();
        return NULL;
    }
    MPI_Comm mpi;
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi);
    return wrap(mpi);
}

void world_leave(struct communicator *world)
{
    communicator_destroy(world);
    MPI_Finalize();
}

int communicator_rank(const struct communicator *communicator)
{
    return communicator->rank;
}

int communicator_size(const struct communicator *communicator)
{
    return communicator->size;
}

struct communicator *communicator_split(struct communicator *parent, int color)
{
    MPI_Comm mpi;
    MPI_Comm_split(parent->mpi, color < 0 ? MPI_UNDEFINED : color, parent->rank, &mpi);
    return wrap(mpi);
}

struct communicator *communicator_split_by_host(struct communicator *parent)
{
    MPI_Comm mpi;
    MPI_Comm_split_type(parent->mpi, MPI_COMM_TYPE_SHARED, parent->rank, MPI_INFO_NULL, &mpi);
    return wrap(mpi);
}

void communicator_destroy(struct communicator *communicator)
{
    if (!communicator)
        return;
    MPI_Comm_free(&communicator->mpi);
    free(communicator->parts);
    free(communicator->counts);
    free(communicator->offsets);
    free(communicator);
}
