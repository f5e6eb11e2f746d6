/* The CPU's kernels. The files of this folder are compiled once for each instruction set ("target").
 *
 * Most kernels have the same form: a `struct NAME_args` with the arguments, and a task function that the thread pool
 * calls with it for ranges of rows or heads. Each result is computed by one task in a fixed order, so the number of
 * threads never changes its bits. */
#pragma once

#include "base/memory.h"
#include "kernels/cpu/ops/simd.h"

/* Appends the target's name to a function's symbol, so that the builds for all targets can link into one program. */
#define PER_TARGET(name) __asm__(#name "_" TARGET_NAME)

/* A task should cover about this many floats to be worth handing to another thread. */
#define TASK_FLOATS ((size_t)16384)

static inline size_t rows_per_task(size_t width)
{
    return CEIL_DIV(TASK_FLOATS, width);
}

/* Each of these fills in one group of the device's operations, and cpu_install fills in all of them. */
void cpu_install(struct device *device) PER_TARGET(cpu_install);
void linear_install(struct device *device) PER_TARGET(linear_install);
void attention_install(struct device *device) PER_TARGET(attention_install);
void indexer_install(struct device *device) PER_TARGET(indexer_install);
void latent_install(struct device *device) PER_TARGET(latent_install);
void latent_heads_install(struct device *device) PER_TARGET(latent_heads_install);
void recurrence_install(struct device *device) PER_TARGET(recurrence_install);
void rows_install(struct device *device) PER_TARGET(rows_install);
void streams_install(struct device *device) PER_TARGET(streams_install);
void ngrams_install(struct device *device) PER_TARGET(ngrams_install);
void vision_install(struct device *device) PER_TARGET(vision_install);
void logits_install(struct device *device) PER_TARGET(logits_install);
void adamw_install(struct device *device) PER_TARGET(adamw_install);
void dimuon_install(struct device *device) PER_TARGET(dimuon_install);
