/* Private directories for the files that Open MPI leaves behind when a job is killed: its shared-memory segments and
 * its session directory. `tinkerd launch` removes the directories after each job. On other hosts, Open MPI's own
 * daemon cleans up. */
#pragma once

#include "base/error.h"

#include <limits.h>

/* The environment variable through which the launcher tells the ranks its shared-memory directory. */
#define SHARED_MEMORY_VARIABLE "TINKERD_SHARED_MEMORY"

struct temp_dirs {
    char shared_memory[PATH_MAX]; /* empty where there is no /dev/shm */
    char temporary[PATH_MAX];
};

bool temp_dirs_create(struct temp_dirs *dirs, struct error *err);
void temp_dirs_remove(const struct temp_dirs *dirs);

/* Makes Open MPI use the launcher's shared-memory directory, if that exists on this host. A rank calls this function
 * before it initializes MPI. */
void temp_dirs_use_in_rank(void);
