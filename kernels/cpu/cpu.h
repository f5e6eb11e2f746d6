/* The CPU as a device. */
#pragma once

#include "kernels/device.h"

struct cpu_options {
    int threads;
    const int *cpus;    /* the OS index to pin each thread to, or NULL */
    size_t cache_size;  /* bytes of level 2 cache per thread, or 0 if unknown */
    const char *target; /* one of cpu_targets(), or NULL for the best */
};

/* The instruction sets that this program and this processor share, best first, ending with NULL. */
const char *const *cpu_targets(void);

/* The calling thread becomes one of the device's threads, and is the only one that may use the device. */
struct device *cpu_create(const struct cpu_options *options, struct error *err);

/* A CPU that cannot compute, and only tells how much memory it would need. It is not destroyed. */
struct device cpu_for_planning(int threads);
