/* What CUDA_VISIBLE_DEVICES, Slurm or a container leaves of the GPUs on the bus. */
#pragma once

#include "launcher/placement/host.h"

/* Those of the host's GPUs that CUDA would show this process, by their place in the list. */
uint64_t visible_gpus_find(const struct host *host);
