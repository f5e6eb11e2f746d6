/* Pages of one size for the KV cache, each of which holds the keys and values of KV_PAGE positions.
 *
 * Pages are allocated from the memory pool in slabs, and are counted by reference, since sequences share them. A page
 * that has been published under a key can be found again, even after its last reference is gone.
 *
 * A page without references is on one of three lists: `evictable` if it is published, `unbacked` if it has no device
 * memory, and otherwise `empty`. */
#pragma once

#include "model/model.h"
#include "model/sample/states.h"

/* All that a full page's content depends on. */
struct page_key {
    uint64_t cache_key;
    uint64_t serial; /* of the page that stands for the tokens before `tokens`, or 0 if there are none */
    uint64_t images; /* the input_images_hash of its positions; earlier pages stand for the images that start there */
    int32_t tokens[KV_PAGE];
};

struct page {
    int physical_index; /* where its memory is, among the pages of all the slabs */
    int references;
    uint64_t serial; /* a number that is never reused, or 0 if the page is not published */
    struct page_key key;
    struct state_slot *cached_state; /* the recurrent state after the page's last token, or NULL */
    struct page *next_in_bucket;
    TAILQ_ENTRY(page) link;
};

struct page_pool {
    struct memory_pool *memory;
    struct copies *copies;
    struct states *states;        /* where the pages' cached states are */
    size_t plane_size, page_size; /* bytes */
    int planes;                   /* of a page, on the rank that has the most: see struct kv_layout */

    void **slabs;                 /* the device allocations that hold the pages */
    int slab_pages;               /* pages in each slab */
    int count, max_count, in_use; /* pages that have memory, the limit on those, and pages that have references */

    struct page *all; /* [max_count], of which the first `initialized` have ever been used */
    int initialized;
    TAILQ_HEAD(, page) empty, evictable; /* `evictable` has the least recently used first */
    TAILQ_HEAD(, page) unbacked;
    int evictable_count, max_evictable;
    struct page **buckets; /* the hash table of published pages */
    size_t bucket_count;
    uint64_t last_serial;
};

/* Collective. Sets the size of the pages. Without planes, the pool never has a page. */
void page_pool_init(struct page_pool *pool, struct model *model, struct copies *copies, struct states *states,
                    int planes, int plane_width);

/* Allows up to `budget` bytes of pages, of which `max_evictable` pages may be kept without references. */
bool page_pool_set_limits(struct page_pool *pool, size_t budget, size_t max_evictable, struct error *err);
void page_pool_destroy(struct page_pool *pool);

/* Returns the bytes of the slabs that `count` pages take. */
size_t page_pool_size_of(const struct page_pool *pool, int count);

/* Collective. Adds one slab of empty pages. Returns false at `max_count`, or if the device has no memory for it. */
bool page_pool_add_slab(struct page_pool *pool);

/* Frees all slabs beyond those for `count` pages, which must be at least `in_use`. The pages that remain may move. */
void page_pool_shrink(struct page_pool *pool, int count);

/* Returns the `plane_stride` of struct kv_layout. */
size_t page_pool_plane_stride(const struct page_pool *pool);

/* Returns a page's device address, which is valid until a slab is next freed. */
void *page_pool_address(const struct page_pool *pool, const struct page *page);

/* Has a page copied before the next step. */
void page_pool_copy(const struct page_pool *pool, const struct page *to, const struct page *from);

/* Returns an empty page for page_pool_hold, after evicting the least recently used if there is none. */
struct page *page_pool_take(struct page_pool *pool);

/* These add and remove a reference, and return whether it was the first or the last. */
bool page_pool_hold(struct page_pool *pool, struct page *page);
bool page_pool_drop(struct page_pool *pool, struct page *page);

/* Returns the page that is published under the key, or NULL. */
struct page *page_pool_find(const struct page_pool *pool, const struct page_key *key);

/* Publishes a page that has references, unless one has that key already. Returns whether the key is now this page's. */
bool page_pool_publish(struct page_pool *pool, struct page *page, const struct page_key *key);

/* Evicts the pages without references that have this cache key. */
void page_pool_invalidate(struct page_pool *pool, uint64_t cache_key);
