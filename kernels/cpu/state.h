/* The CPU device's private state, which the kernels of every instruction set share. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/device.h"

/* The number of floats in a vector on every target, which is also the number of outputs in a panel of packed
 * weights. */
#define LANES 16

struct cpu {
    struct thread_pool *thread_pool;
    float *blocks;       /* [threads][block_floats]: where each thread packs a block of a matmul's b */
    size_t block_floats; /* a multiple of LANES */
};

static inline struct cpu *cpu_of(struct device *device)
{
    return device->state;
}

/* Each of these fills in the device's operations with the kernels of one instruction set. */
void cpu_install_portable(struct device *device);
void cpu_install_avx2(struct device *device);
void cpu_install_avx512(struct device *device);
