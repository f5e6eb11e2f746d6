/* Running mpirun, and being rid of everything that it started. */
#pragma once

#include <sys/types.h>

#include "launcher/options.h"
#include "launcher/supervise/scratch.h"

struct mpirun {
    const struct options *options;
    const struct passed_words *passed;
    int major_version; /* of Open MPI */
    char self[PATH_MAX];
};

/* Finds out which Open MPI this is, and makes this process the heir of any rank that loses its mpirun. */
bool mpirun_prepare(struct mpirun *mpirun, const struct options *options, const struct passed_words *passed,
                    struct error *err);

/* In a session of its own, so that Ctrl-C reaches only the launcher. Returns -1 on failure. */
pid_t mpirun_start(const struct mpirun *mpirun, const struct scratch *scratch, struct error *err);

/* Kills and reaps every descendant of this process. */
void mpirun_kill_all(void);
