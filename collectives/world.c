#include "collectives/world.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/progress.h"
#include "collectives/internal.h"
#include "collectives/tensors.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void world_abort(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_error("%s", text);
    quick_exit(EXIT_FAILURE);
}

void mpi_wait(MPI_Request *request)
{
    double start = clock_now();
    int done = 0;
    for (MPI_Test(request, &done, MPI_STATUS_IGNORE); !done; MPI_Test(request, &done, MPI_STATUS_IGNORE)) {
        progress_poll_peers();
        clock_back_off_lockstep(start);
    }
    progress_advance_if_watched();
}

int mpi_count(size_t size)
{
    if (size > INT_MAX)
        world_abort("a message of %zu bytes is too large for MPI", size);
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
    made.terms = memory_new(HOST_CHUNK_FLOATS + size, sizeof *made.terms, &err);
    made.counts = memory_new(2 * size, sizeof *made.counts, &err);
    made.offsets = memory_new(2 * size, sizeof *made.offsets, &err);
    made.transfers = memory_new(size, sizeof *made.transfers, &err);
    made.requests = memory_new(2 * size, sizeof(MPI_Request), &err);
    if (!communicator || !made.terms || !made.counts || !made.offsets || !made.transfers || !made.requests)
        world_abort("%s", err.message);
    *communicator = made;
    return communicator;
}

static const struct launcher {
    const char *size_variable, *rank_variable, *advice;
} launchers[] = {
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
     "use the mpirun of the MPI installation that tinkerd was built with"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "use srun --mpi=pmix, or mpirun"},
    {"PMI_SIZE", "PMI_RANK", "use Open MPI's mpirun, or srun --mpi=pmix"},
};

/* Detects a launcher that this MPI library cannot talk to. Such a launcher starts N unrelated jobs of one rank each,
 * which only its environment variables reveal. The first copy reports the error. The others wait a second before they
 * exit, since any exit may make the launcher kill them all. */
static bool check_launcher(int size, struct error *err)
{
    const struct launcher *launcher = launchers;
    while (launcher < launchers + COUNT_OF(launchers) && !getenv(launcher->size_variable))
        launcher++;
    const char *copies = launcher < launchers + COUNT_OF(launchers) ? getenv(launcher->size_variable) : NULL;
    if (!copies || size > 1 || strtol(copies, NULL, 10) <= 1)
        return true;
    const char *rank = getenv(launcher->rank_variable);
    if (rank && strtol(rank, NULL, 10) > 0) {
        clock_sleep(1);
        _exit(2);
    }
    return fail(err, ERROR_USER, "%s copies were started that MPI has not joined into one job: %s", copies,
                launcher->advice);
}

struct communicator *world_join(struct error *err)
{
    bool alone = !getenv("PMIX_RANK") && !getenv("PMI_FD"); /* no launcher that MPI can talk to */
    if (alone) {
        /* Open MPI 4 would start a helper daemon, which fails where there is no ssh. */
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        /* It would also give all such processes of a user the same temporary directory, which one of them may remove
         * while another is starting. A single process does not need it. */
        setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    }
    /* NCCL would keep a graph's buffers registered for as long as the graph lives, but the memory pool may free them
     * sooner. The variable is set here because the environment can be changed safely only before there are threads. */
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    /* Check before MPI_Init, which under srun without PMIx would abort with a page of advice from each rank. */
    if (alone && !check_launcher(1, err))
        return NULL;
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

struct communicator *communicator_split(struct communicator *parent, int color, int key)
{
    MPI_Comm mpi;
    MPI_Comm_split(parent->mpi, color < 0 ? MPI_UNDEFINED : color, key, &mpi);
    return tensors_inherit(wrap(mpi), parent);
}

struct communicator *communicator_split_by_host(struct communicator *parent)
{
    MPI_Comm mpi;
    MPI_Comm_split_type(parent->mpi, MPI_COMM_TYPE_SHARED, parent->rank, MPI_INFO_NULL, &mpi);
    return wrap(mpi);
}

struct communicator *communicator_subset(struct communicator *parent, const int *ranks, int count)
{
    MPI_Group all, some;
    MPI_Comm mpi;
    MPI_Comm_group(parent->mpi, &all);
    MPI_Group_incl(all, count, ranks, &some);
    progress_begin_blocking_collective();
    MPI_Comm_create_group(parent->mpi, some, 0, &mpi);
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    return tensors_inherit(wrap(mpi), parent);
}

void communicator_destroy(struct communicator *communicator)
{
    if (!communicator)
        return;
    progress_begin_blocking_collective();
    tensors_detach(communicator);
    MPI_Comm_free(&communicator->mpi);
    free(communicator->terms);
    free(communicator->counts);
    free(communicator->offsets);
    free(communicator->transfers);
    free(communicator->requests);
    free(communicator);
}
