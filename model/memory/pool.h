/* The device memory that a worker has beside its weights, and who gets it.
 *
 * There are three users. When they want more than there is, it goes to them in this order:
 *
 *   1. adapters, which only the head can evict; it does so when they leave a training pass too little;
 *   2. the least workspace with which the pass at hand can run;
 *   3. the KV cache of the sequences that are being decoded, which otherwise are computed again later;
 *   4. more workspace, with which a training pass keeps activations instead of computing them again;
 *   5. the prefix cache, and workspace that is left over from earlier passes.
 *
 * None of this changes a bit of any result. Every rank of a replica keeps the same accounts, with the sizes of
 * whichever needs the most, so they all decide alike. The functions that allocate are collective: all succeed, or none
 * does. */
#pragma once

#include "collectives/collective.h"
#include "kernels/device.h"

/* Adapters, the workspace of passes and the KV cache all borrow from one pool. In bytes. */
struct memory_limits {
    size_t pool;        /* its size; each field below caps one use of it */
    size_t activations; /* kept for the backward pass; the layers beyond it are recomputed */
    size_t kv_cache;    /* with the states of recurrent layers */
    size_t adapters;    /* of runs and samplers; beyond it, the head makes them take turns */
};

/* How the pool asks the KV cache for memory. */
struct cache_owner {
    void *context;
    size_t (*in_use)(const void *context); /* bytes that the sequences being decoded hold */
    void (*shrink)(void *context, size_t limit);
};

struct memory_pool {
    struct device *device;
    struct communicator *replica;
    size_t capacity, adapters, cache;
    struct cache_owner cache_owner; /* zeros while there is no cache */

    void *workspace;
    size_t workspace_size;
    uint64_t workspace_serial; /* changes whenever the workspace is released */

    /* The cache leaves this much for the workspace, so that it is not made to shrink again at every pass: the most that
     * a step of decoding has needed, and the least that the last training pass did. The decoder clears them. */
    size_t step_reserve, training_reserve;

    size_t refused;    /* the size of the last workspace that did not fit beside the adapters */
    bool may_overdraw; /* see memory_pool_allow_overdraft */
};

/* Collective. */
void memory_pool_init(struct memory_pool *pool, struct device *device, struct communicator *replica, size_t capacity);
void memory_pool_destroy(struct memory_pool *pool);

/* Collective: the largest of the ranks' sizes, rounded up a little. */
size_t memory_pool_agree_size(struct memory_pool *pool, size_t size);

/* Collective: the smallest of the ranks' limits, rounded down a little. */
size_t memory_pool_agree_limit(struct memory_pool *pool, size_t limit);

void *memory_pool_add_adapter(struct memory_pool *pool, size_t size, struct error *err);
void memory_pool_remove_adapter(struct memory_pool *pool, void *memory, size_t size);

/* The most that the cache may grow to at present. */
size_t memory_pool_cache_limit(const struct memory_pool *pool);

/* Within that limit. It returns NULL if the device turns out not to have that much. */
void *memory_pool_add_cache(struct memory_pool *pool, size_t size);
void memory_pool_remove_cache(struct memory_pool *pool, void *memory, size_t size);

/* The workspace that a pass can have without evicting any sequence. */
size_t memory_pool_workspace_limit(const struct memory_pool *pool);

/* Makes `workspace` at least that large, evicting sequences if it must. What it held is then undefined. */
bool memory_pool_reserve_workspace(struct memory_pool *pool, size_t size, struct error *err);

/* While this is allowed, a workspace on a host may exceed the pool, whose size there is only a worker's share of the
 * memory. It is for replays, which cannot be refused without losing a run. */
void memory_pool_allow_overdraft(struct memory_pool *pool, bool allowed);
