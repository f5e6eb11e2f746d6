/* Running mpirun, and being rid of everything that it started. */
#pragma once

#include "launcher/options/options.h"
#include "launcher/placement/hostlist.h"
#include "launcher/supervise/temp_dirs.h"

#include <sys/types.h>

struct mpirun {
    const struct options *options;
    const struct forwarded_args *forwarded;
    int major_version; /* of Open MPI */
    char self[PATH_MAX];
};

/* Finds out which Open MPI this is, and makes this process the heir of any rank that loses its mpirun. */
bool mpirun_prepare(struct mpirun *mpirun, const struct options *options, const struct forwarded_args *forwarded,
                    struct error *err);

/* The shape of one job. */
struct job_spec {
    int ranks;
    struct hostlist hosts; /* with their ranks; if it is empty, mpirun's own arguments decide */
    char sizes[sizeof(((struct options *)NULL)->sizes)];
};

/* In a session of its own, so that Ctrl-C reaches only the launcher. Returns -1 on failure. */
pid_t mpirun_start(const struct mpirun *mpirun, const struct job_spec *spec, const struct temp_dirs *dirs,
                   struct error *err);

/* Whether a program can be started on each of the hosts. */
bool mpirun_can_reach(const struct mpirun *mpirun, const struct listed_host *hosts, int count);

/* Kills and reaps every descendant of this process. */
void mpirun_kill_all(void);
