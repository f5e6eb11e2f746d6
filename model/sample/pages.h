/* The pages of the KV cache, and the prefix cache.
 *
 * A page holds the keys and values of KV_PAGE positions. Pages are allocated from the memory pool in slabs, and are
 * counted by reference, since sequences share them. A full page enters the prefix cache, and stays there after its
 * sequence has ended. That cache is a hash table keyed by the page's tokens, the page before it and the job's
 * `cache_key`, which keeps adapters and tenants apart. By batch invariance, a page that is found there has the same
 * bits as computing it again would give.
 *
 * A page that no sequence refers to is on one of three lists: `evictable` if it is in the prefix cache, `unbacked` if
 * it has no device memory, and otherwise `empty`. */
#pragma once

#include "model/model.h"
#include "model/sample/decode_job.h"
#include "model/sample/states.h"

struct pages {
    struct memory_pool *pool;
    struct states states;
    size_t plane_size, page_size; /* bytes; `page_size` is the largest of any rank, as the pool counts it */
    int planes;                   /* of a page: see struct kv_layout */

    void **slabs;                 /* the device allocations that hold the pages */
    int slab_pages;               /* pages in each slab */
    int count, max_count, in_use; /* pages that have memory, the limit on those, and pages that sequences refer to */

    struct page *all; /* [max_count], of which the first `initialized` have ever been used */
    int initialized;
    TAILQ_HEAD(, page) empty, evictable; /* `evictable` has the least recently used first */
    TAILQ_HEAD(, page) unbacked;
    int evictable_count, max_evictable;
    struct page **buckets; /* the prefix cache's hash table */
    size_t bucket_count;
    uint64_t last_serial;
};

/* Starts without pages, and allows up to `budget` bytes of them. It is collective, but may fail on some ranks only, so
 * the caller must agree on the result. The caller also creates `states`. */
bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err);
void pages_destroy(struct pages *pages);

/* Returns the bytes of the slabs that `count` pages take. */
size_t pages_size_of(const struct pages *pages, int count);

/* Collective. Adds one slab of empty pages. Returns false at `max_count`, or if the device has no memory for it. */
bool pages_add_slab(struct pages *pages);

/* Frees all slabs beyond those for `count` pages, which must be at least `in_use`. The pages that remain may move. */
void pages_shrink(struct pages *pages, int count);

/* Returns the `plane_stride` of struct kv_layout. */
size_t pages_plane_stride(const struct pages *pages);

/* Sets the sequence's `addresses`, which are valid until a slab is next added or freed. */
void pages_resolve_addresses(const struct pages *pages, struct sequence *sequence);

/* Returns whether the model is recurrent and the sequence has no state yet. */
bool pages_needs_state(const struct pages *pages, const struct sequence *sequence);

/* Returns how many more pages the sequence needs for its tokens, not counting those that it shares with its prompt. */
int pages_missing(const struct sequence *sequence);

/* Returns the position up to which a step may compute the sequence. That is its length, except that in a recurrent
 * model a prompt's segment ends wherever its state is to be cached. */
int pages_segment_end(const struct pages *pages, const struct sequence *sequence);

/* Gives the sequence its missing pages and its state, which cache_reserve must have made available. A completion
 * without pages starts from those of its prompt, which must be fully computed. */
void pages_allocate(struct pages *pages, struct sequence *sequence);

/* Takes away the sequence's pages and state. If it is scheduled again, its tokens are computed again. */
void pages_release(struct pages *pages, struct sequence *sequence);

/* Searches the prefix cache for the first `length` tokens of a prompt that has no pages yet. The prompt gets the pages
 * that match, and its `matched` and `computed` are set. */
void pages_match_prefix(struct pages *pages, struct sequence *prompt, int length);

/* Adds to the prefix cache the pages that the sequence has filled since it had `computed_before` tokens computed. */
void pages_add_to_prefix_cache(struct pages *pages, const struct sequence *sequence, int computed_before);

/* Evicts the unreferenced pages that have this cache key, because the adapter's weights are gone. */
void pages_invalidate_prefixes(struct pages *pages, uint64_t cache_key);
