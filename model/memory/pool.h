/* The pool is the device memory that a worker has beside its weights. Adapters, the workspace of a pass and the KV
 * cache all allocate from it. When they want more than there is, their priority is:
 *
 *   1. adapters, which only the head can evict; it does so when they leave too little for a training pass;
 *   2. the smallest workspace with which the current pass can run;
 *   3. the KV cache of the sequences that are being decoded, which otherwise are preempted and computed again later;
 *   4. more workspace, with which a training pass keeps activations instead of recomputing them;
 *   5. the prefix cache, and workspace that is left over from earlier passes.
 *
 * No choice here changes a bit of any result. Every rank of a replica accounts for each allocation at the size of the
 * rank that needs the most, so all ranks decide alike. The functions that allocate are collective: they succeed on
 * every rank or on none. */
#pragma once

#include "collectives/collective.h"
#include "kernels/device.h"

/* The size of the pool, and a cap on each use of it, in bytes. */
struct memory_limits {
    size_t pool;
    size_t activations; /* kept for the backward pass; layers that do not fit are recomputed */
    size_t kv_cache;    /* including the states of recurrent layers */
    size_t adapters;    /* of runs and samplers; beyond this, the head swaps them in and out */
};

/* The callbacks through which the pool takes memory back from the KV cache. */
struct cache_owner {
    void *context;
    size_t (*in_use)(const void *context);       /* returns the bytes that sequences being decoded hold */
    void (*shrink)(void *context, size_t limit); /* to at most `limit` bytes, preempting sequences if need be */
};

struct memory_pool {
    struct device *device;
    struct communicator *replica;
    size_t capacity, adapters, cache; /* bytes: the pool's size, and what adapters and the KV cache have of it */
    struct cache_owner cache_owner;   /* zeros while there is no cache */

    void *workspace; /* the memory of the current pass, which later passes reuse */
    size_t workspace_size;
    uint64_t workspace_serial; /* changes whenever the workspace is released */

    /* The KV cache leaves the larger of these free for the workspace, so that it need not shrink at every pass. They
     * are the largest workspace that a decode step has needed, and the smallest with which the last training pass could
     * have run. The decoder resets them. */
    size_t step_reserve, training_reserve;

    size_t refused;    /* the size of the last workspace that did not fit beside the adapters */
    bool may_overdraw; /* see memory_pool_allow_overdraft */
};

/* Collective. The pool gets the smallest of the ranks' capacities, and allocates nothing yet. */
void memory_pool_init(struct memory_pool *pool, struct device *device, struct communicator *replica, size_t capacity);
void memory_pool_destroy(struct memory_pool *pool);

/* Collective. Returns the largest of the ranks' sizes, rounded up to 4 KiB. */
size_t memory_pool_agree_size(struct memory_pool *pool, size_t size);

/* Collective. Returns the smallest of the ranks' limits, rounded down to 4 KiB. */
size_t memory_pool_agree_limit(struct memory_pool *pool, size_t limit);

/* Collective. Returns zeroed memory for an adapter, taking it from the workspace and the KV cache if need be, or
 * NULL. */
void *memory_pool_add_adapter(struct memory_pool *pool, size_t size, struct error *err);
void memory_pool_remove_adapter(struct memory_pool *pool, void *memory, size_t size);

/* Returns the size to which the KV cache may grow at present. */
size_t memory_pool_cache_limit(const struct memory_pool *pool);

/* Collective. Allocates for the KV cache, which must stay within memory_pool_cache_limit. Returns NULL if the device
 * turns out not to have that much free. */
void *memory_pool_add_cache(struct memory_pool *pool, size_t size);
void memory_pool_remove_cache(struct memory_pool *pool, void *memory, size_t size);

/* Returns the largest workspace that a pass can have without preempting any sequence. */
size_t memory_pool_workspace_limit(const struct memory_pool *pool);

/* Collective. Makes the pool's workspace at least `size` bytes, preempting sequences if it must. The workspace's
 * contents are then undefined. */
bool memory_pool_reserve_workspace(struct memory_pool *pool, size_t size, struct error *err);

/* While an overdraft is allowed, a workspace in host memory may exceed the pool, whose size there is only this worker's
 * share of the host's memory. It is for passes that replay a run's journal: refusing one would lose the run. */
void memory_pool_allow_overdraft(struct memory_pool *pool, bool allowed);
