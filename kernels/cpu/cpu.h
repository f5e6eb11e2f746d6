/* The CPU as a device. Its memory is the host's, its activations are fp32, and each operation has finished when its
 * call returns. The kernels are built for several instruction sets ("targets"), and one is chosen at creation. */
#pragma once

#include "kernels/device.h"

struct cpu_options {
    int threads;
    const int *cpus;    /* the OS index to pin each thread to, or NULL */
    size_t cache_size;  /* bytes of level 2 cache per thread, or 0 if unknown */
    const char *target; /* one of cpu_targets(), or NULL for the best */
};

/* Returns the names of the targets that were built in and that this processor can run, best first, ending with NULL. */
const char *const *cpu_targets(void);

/* Returns a device, to be freed with its `destroy`, or NULL with an error. The calling thread becomes one of the
 * device's compute threads, and is the only thread that may use the device. */
struct device *cpu_create(const struct cpu_options *options, struct error *err);

/* Returns a device for the memory plan: it can report sizes, but cannot compute. The caller must not destroy it. */
struct device cpu_for_planning(int threads);
