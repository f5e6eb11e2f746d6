/* Starts mpirun, and kills every process that it leaves behind. */
#pragma once

#include "launcher/options/options.h"
#include "launcher/placement/hostlist.h"
#include "launcher/supervise/temp_dirs.h"

#include <sys/types.h>

struct mpirun {
    const struct options *options;
    const struct forwarded_args *forwarded;
    int major_version;   /* of Open MPI */
    char self[PATH_MAX]; /* the path of this program, which every rank runs */
};

/* Finds the version of Open MPI, and makes this process a subreaper, so that it inherits any rank whose mpirun dies. */
bool mpirun_prepare(struct mpirun *mpirun, const struct options *options, const struct forwarded_args *forwarded,
                    struct error *err);

/* Returns whether the user's arguments for mpirun choose the hosts. */
bool mpirun_args_name_hosts(const struct forwarded_args *forwarded);

/* The ranks, hosts and group sizes with which one job is started. */
struct job_spec {
    int ranks;
    struct hostlist hosts; /* with rank counts; if empty, the user's mpirun arguments choose the hosts */
    char sizes[sizeof(((struct options *)NULL)->sizes)]; /* the value of --sizes */
    char kept_stages[4 * MAX_GROUPS + 1];                /* the value of --kept-stages, or empty */
};

/* Starts mpirun in a new session, so that Ctrl-C reaches only the launcher. Returns its process id, or -1 on
 * failure. */
pid_t mpirun_start(const struct mpirun *mpirun, const struct job_spec *spec, const struct temp_dirs *dirs,
                   struct error *err);

/* Returns whether mpirun can start a program on every one of the hosts. It ends with mpirun_kill_all, so no job may
 * be running. */
bool mpirun_can_reach(const struct mpirun *mpirun, const struct listed_host *hosts, int count);

/* Kills and reaps every descendant of this process. */
void mpirun_kill_all(void);
