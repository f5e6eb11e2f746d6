/* What the CPU's operations share, whichever instruction set they are built for. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/device.h"

/* Columns in a panel of a packed matrix, and floats in a vector on every target. */
#define LANES 16

struct cpu {
    struct thread_pool *pool;
    float *blocks;       /* [threads][block_floats]: where a product lays out its right operand */
    size_t block_floats; /* a multiple of LANES */
};

static inline struct cpu *cpu_of(struct device *device)
{
    return device->state;
}

void cpu_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random);

/* Each fills in the operations of one instruction set. */
void cpu_install_portable(struct device *device);
void cpu_install_avx2(struct device *device);
void cpu_install_avx512(struct device *device);
