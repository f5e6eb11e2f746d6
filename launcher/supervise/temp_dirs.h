/* Private directories for what Open MPI leaves behind when a job is killed: its shared-memory segments and its session
 * directory. `tinkerd launch` removes them whole after each job. On other hosts, Open MPI's own daemon tidies up. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define SHARED_MEMORY_VARIABLE "TINKERD_SHARED_MEMORY"

struct temp_dirs {
    char shared_memory[PATH_MAX]; /* empty where there is no /dev/shm */
    char temporary[PATH_MAX];
};

bool temp_dirs_create(struct temp_dirs *dirs, struct error *err);
void temp_dirs_remove(const struct temp_dirs *dirs);

/* For a rank, before it joins the job: has Open MPI use the launcher's directory, if this host has it. */
void temp_dirs_use_in_rank(void);
