/* Private directories for what Open MPI leaves behind when a job is killed: its shared-memory segments and its session
 * directory. `tinkerd launch` removes them whole after each job. On other hosts, Open MPI's own daemon tidies up. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define SCRATCH_VARIABLE "TINKERD_SHARED_MEMORY"

struct scratch {
    char shared_memory[PATH_MAX]; /* empty where there is no /dev/shm */
    char temporary[PATH_MAX];
};

bool scratch_create(struct scratch *scratch, struct error *err);
void scratch_remove(const struct scratch *scratch);

/* For a rank, before it joins the job: has Open MPI use the launcher's directory, if this host has it. */
void scratch_adopt(void);
