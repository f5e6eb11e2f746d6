/* Chooses and creates the device that a rank computes on, as --device asks. */
#pragma once

#include "collectives/tensors.h"
#include "kernels/cpu/cpu.h"

struct device_request {
    const char *kind; /* auto, cpu or cuda */
    struct cpu_options cpu;
    const char *gpu; /* the PCI address of the rank's GPU; empty if it has none; NULL to choose by local_rank */
    int local_rank;  /* the rank's index among the workers of its host */
};

struct chosen_device {
    struct device *device;
    const struct transport *transport; /* NULL if MPI can read and write the device's memory */
    struct error reason;               /* why --device auto chose this device */
};

/* Returns how many GPUs NVIDIA's driver shows this process, or 0 if there is no driver. */
int devices_count_gpus(void);

/* Creates the device, which the caller destroys. The call is collective: all of `peers` get the same kind of device,
 * and all fail if one does. If every peer has a GPU and tinkerd was built with CUDA, "auto" fails rather than fall
 * back to the CPU. */
bool devices_choose(const struct device_request *request, struct communicator *peers, struct chosen_device *out,
                    struct error *err);

/* Returns whether this installation has the CUDA module, which it does not load. */
bool devices_have_module(void);
