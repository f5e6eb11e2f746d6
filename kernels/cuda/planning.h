/* What can be known of a GPU device without a GPU: its limits, and the sizes of its operations' workspaces.
 *
 * planning.c, and the workspace.h in each folder of kernels, are plain C that needs no CUDA. They are built into the
 * program as well as into the module, so that `tinkerd plan` has the workers' own figures on any machine. */
#pragma once

#include "kernels/device.h"

/* The largest head size of attention, and the largest key size of a scan or value size of the delta rule. */
#define GPU_MAX_HEAD_SIZE 256
#define GPU_MAX_STATE_SIZE 128

/* Returns a device for the memory plan: it can report sizes, but cannot compute. A real GPU device starts as one. */
struct device gpu_for_planning(size_t memory, int multiprocessors);
