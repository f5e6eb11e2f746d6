/* The sizes in the workspace of attention, which the kernels share with kernels/cuda/planning.c. */
#pragma once

#include "base/memory.h"
#include "kernels/device.h"

#define WARP_ROWS 16    /* queries per warp; in the dk/dv kernel, keys per warp */
#define BLOCK_N KV_PAGE /* keys per main loop step; in the dk/dv kernel, queries too */
#define SPLIT_SIZE 256  /* keys that have a softmax of their own: see attention_forward.cu */
#define BLOCKS_PER_SM 3 /* how many blocks of the forward kernel fit on an SM, with head sizes of up to 128 */

#define SOFTMAX_STATE_BYTES 8
#define QUERY_STATS_BYTES 16
#define MAX_SPLIT_BYTES (64 * MIB)

/* If fewer warps than this have queries, the splits run in parallel. That pays off for a few sequences on any GPU. */
static inline size_t min_busy_warps(const struct device *device)
{
    return MAX((size_t)BLOCKS_PER_SM * device->threads, (size_t)32);
}

/* Returns the size of the splits' results in the workspace. */
static inline size_t split_bytes(size_t splits, size_t queries, int size)
{
    return splits * queries * ((size_t)size * sizeof(float) + SOFTMAX_STATE_BYTES);
}

static inline size_t attention_backward_workspace(const struct head_shape *heads, int rows)
{
    return (size_t)rows * heads->queries * QUERY_STATS_BYTES;
}
