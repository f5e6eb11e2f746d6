/* The memory pool is the device memory that a worker has besides its weights. Adapters, the KV cache and the pass
 * buffer all allocate from it. The pass buffer is the one allocation that holds all the tensors of the current pass.
 * When the three want more than there is, their priority is:
 *
 *   1. adapters, which only the head can evict; it does so when they leave too little for a training pass;
 *   2. the smallest pass buffer with which the current pass can run;
 *   3. the KV cache of the sequences that are being decoded, which otherwise are preempted and computed again later;
 *   4. a larger pass buffer, with which a training pass keeps activations instead of recomputing them;
 *   5. the prefix cache, and a pass buffer that is left over from an earlier pass.
 *
 * No choice here changes a bit of any result. Every rank of a replica accounts for each allocation at the size of the
 * rank that needs the most, so all ranks decide alike. The functions that allocate are collective: they succeed on
 * every rank or on none. */
#pragma once

#include "collectives/collective.h"
#include "kernels/device.h"

#define OFFLOAD_DIVISOR 2 /* on a GPU, `offload_above` is the pool divided by this */

/* The size of the pool, and a cap on each use of it, in bytes. */
struct memory_limits {
    size_t pool;
    size_t activations;   /* kept for the backward pass; layers that do not fit are recomputed */
    size_t kv_cache;      /* including the states of recurrent layers */
    size_t adapters;      /* of runs and samplers; beyond this, the head swaps them in and out */
    size_t offload_above; /* a run that would be larger is offloaded (see model/lora/adapter.h); 0 if none is */
    size_t image_cache;   /* for the encodings of images; this is host memory, and no part of the pool */
};

/* The callbacks through which the pool takes memory back from the KV cache. */
struct cache_owner {
    void *context;
    size_t (*in_use)(const void *context);       /* returns the bytes that sequences being decoded hold */
    void (*shrink)(void *context, size_t limit); /* to at most `limit` bytes, preempting sequences if need be */
    void (*drain)(void *context);                /* see memory_pool_drain_steps */
};

struct memory_pool {
    struct device *device;
    struct communicator *replica;
    size_t capacity, adapters, cache; /* bytes: the pool's size, and what adapters and the KV cache have of it */
    struct cache_owner cache_owner;   /* zeros while there is no cache */

    void *pass_buffer; /* later passes reuse it if it is large enough */
    size_t pass_buffer_size;
    uint64_t pass_buffer_serial; /* changes whenever the pass buffer is released */

    /* The KV cache leaves the larger of these free for the pass buffer, so that it need not shrink at every pass. They
     * are the largest pass buffer that a decode step has needed, and the smallest with which the last training pass
     * could have run. The decoder zeroes them when it gets a job while it has none, and when a sequence would not fit
     * otherwise. */
    size_t decode_headroom, training_headroom;

    size_t refused_size; /* bytes of the last pass buffer that did not fit beside the adapters */
    bool may_overcommit; /* see memory_pool_allow_overcommit */
};

/* Collective. The pool gets the smallest of the ranks' capacities, and allocates nothing yet. */
void memory_pool_init(struct memory_pool *pool, struct device *device, struct communicator *replica, size_t capacity);
void memory_pool_destroy(struct memory_pool *pool);

/* Collective. Returns the largest of the ranks' sizes, rounded up to 4 KiB. */
size_t memory_pool_agree_size(struct memory_pool *pool, size_t size);

/* Collective. Returns the smallest of the ranks' limits, rounded down to 4 KiB. */
size_t memory_pool_agree_limit(struct memory_pool *pool, size_t limit);

/* Collective. Has the decoder compute its steps in flight to their end, so that they need the pass buffer and the KV
 * cache no longer. The pool does this itself before it frees any of those. */
void memory_pool_drain_steps(struct memory_pool *pool);

/* Collective. Returns zeroed memory for an adapter, taking it from the pass buffer and the KV cache if need be, or
 * NULL. */
void *memory_pool_add_adapter(struct memory_pool *pool, size_t size, struct error *err);
void memory_pool_remove_adapter(struct memory_pool *pool, void *memory, size_t size);

/* Returns the size to which the KV cache may grow at present. */
size_t memory_pool_cache_limit(const struct memory_pool *pool);

/* Collective. Allocates for the KV cache, which must stay within memory_pool_cache_limit. Returns NULL if the device
 * turns out not to have that much free. */
void *memory_pool_add_cache(struct memory_pool *pool, size_t size);
void memory_pool_remove_cache(struct memory_pool *pool, void *memory, size_t size);

/* Returns whether so many bytes fit beside the adapters, if all else gives way. */
bool memory_pool_can_fit(const struct memory_pool *pool, size_t size);

/* Returns the largest pass buffer that a pass can have without preempting any sequence. */
size_t memory_pool_pass_buffer_limit(const struct memory_pool *pool);

/* Collective. Makes the pass buffer at least `size` bytes, preempting sequences if it must. Its contents are then
 * undefined. */
bool memory_pool_reserve_pass_buffer(struct memory_pool *pool, size_t size, struct error *err);

/* Collective. The same for the vision encoder, which borrows the pass buffer. Only the advice in its error differs. */
bool memory_pool_reserve_for_images(struct memory_pool *pool, size_t size, struct error *err);

/* Collective. The same for a step of decoding that joins others in flight. Those are drained only if the buffer has to
 * grow. It then gets room to spare if that is free, since the steps of a long prompt each need more than the last. */
bool memory_pool_share_pass_buffer(struct memory_pool *pool, size_t size, struct error *err);

/* While overcommit is allowed, the pass buffer may exceed the pool on a CPU, where the pool's size is only this
 * worker's share of the host's memory. It is for passes that replay a run's journal: refusing one would lose the
 * run. */
void memory_pool_allow_overcommit(struct memory_pool *pool, bool allowed);
