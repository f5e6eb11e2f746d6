/* Finds which GPUs on the PCI bus are left visible by CUDA_VISIBLE_DEVICES, Slurm or a container. */
#pragma once

#include "launcher/placement/host.h"

/* Returns the GPUs that CUDA would show this process, as a mask in which bit i stands for host->gpus[i]. */
uint64_t visible_gpus_find(const struct host *host);
