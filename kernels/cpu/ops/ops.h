/* The files of this folder are compiled once for each instruction set. */
#pragma once

#include "base/memory.h"
#include "kernels/cpu/ops/simd.h"

/* Gives a function the target's name as a suffix in the object file, so that all the builds link into one program. */
#define PER_TARGET(name) __asm__(#name "_" TARGET_NAME)

/* Floats that make a task worth handing to another thread. */
#define TASK_FLOATS ((size_t)16384)

static inline size_t rows_per_task(size_t width)
{
    return CEIL_DIV(TASK_FLOATS, width);
}

/* Each file fills in its operations. */
void cpu_install(struct device *device) PER_TARGET(cpu_install);
void linear_install(struct device *device) PER_TARGET(linear_install);
void attention_install(struct device *device) PER_TARGET(attention_install);
void recurrence_install(struct device *device) PER_TARGET(recurrence_install);
void rows_install(struct device *device) PER_TARGET(rows_install);
void logits_install(struct device *device) PER_TARGET(logits_install);
void adamw_install(struct device *device) PER_TARGET(adamw_install);
