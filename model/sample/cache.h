/* Decides how many pages (pages.h) and recurrent states (states.h) the KV cache has. The cache takes memory from the
 * memory pool as sequences need it, and gives memory back when the pool asks. Every rank of the replica must make the
 * same calls, since those that allocate are collective. */
#pragma once

#include "model/sample/pages.h"

struct cache {
    struct pages pages;
    size_t budget;       /* the maximum size in bytes, however much the pool has free */
    int max_idle_states; /* no spare slot is added once this many state slots are idle */
};

bool cache_create(struct cache *cache, struct model *model, struct error *err);
void cache_destroy(struct cache *cache); /* every sequence must have been released */

/* Returns the bytes that the cache may have at present: its budget, or less if the pool cannot spare that much. */
size_t cache_limit(const struct cache *cache);

/* Returns the bytes that sequences hold. The rest of the cache can be freed without preempting any. */
size_t cache_in_use(const struct cache *cache);

/* Returns the bytes that a sequence would need if the cache held only it and its prompt. */
size_t cache_min_size(const struct cache *cache, const struct sequence *sequence);

/* Returns the pages that a sequence is missing, plus `spare` of each kind that the model has. */
struct page_counts cache_pages_wanted(const struct cache *cache, const struct sequence *sequence, int spare);

/* Makes enough pages and states available for pages_allocate to serve the sequence, with `spare` pages left over. It
 * grows the cache if need be, and preempts nothing. Returns false if the cache cannot grow that far. */
bool cache_reserve(struct cache *cache, const struct sequence *sequence, int spare);

/* Adds an empty state slot if there is none and the limits allow, so that the next use of a slot need not evict a
 * cached state. */
void cache_add_spare_state(struct cache *cache);

/* Shrinks the cache to at most `limit` bytes, which must be at least cache_in_use. */
void cache_shrink(struct cache *cache, size_t limit);
