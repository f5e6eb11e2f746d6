/* Making the device that the options ask for. */
#pragma once

#include "collectives/tensors.h"
#include "kernels/cpu/cpu.h"

struct device_wish {
    const char *kind; /* auto, cpu or cuda */
    struct cpu_options cpu;
    const char *gpu; /* the PCI address of the one that the rank was given; empty for none, NULL to ask CUDA */
    int local_rank;  /* the rank's place among the workers of its host */
};

struct chosen_device {
    struct device *device;
    const struct transport *transport; /* NULL if MPI reaches its memory */
    struct error reason;               /* why auto chose it */
};

/* Collective: all of `peers` get the same kind of device, and all fail if one does. Where each has a GPU and
 * tinkerd was built with CUDA, auto fails rather than fall back to the CPU. */
bool devices_choose(const struct device_wish *request, struct communicator *peers, struct chosen_device *out,
                    struct error *err);
