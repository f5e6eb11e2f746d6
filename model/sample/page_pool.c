#include "model/sample/page_pool.h"

#include "base/memory.h"
#include "base/random.h"
#include "collectives/collective.h"

#include <stdlib.h>

#define MAX_PAGES ((size_t)1 << 22)
#define MAX_SLAB_PAGES 64
#define MIN_SLABS 64 /* in a cache of full size, so that it grows and shrinks in small steps */

void page_pool_init(struct page_pool *pool, struct model *model, struct copies *copies, struct states *states,
                    int planes, int plane_width)
{
    *pool = (struct page_pool){
        .memory = &model->pool,
        .copies = copies,
        .states = states,
        .plane_size = kv_plane_size(model->device->activations, plane_width),
        .planes = collective_maximum(model->replica, planes), /* so that a stage without planes has pages too */
        .empty = TAILQ_HEAD_INITIALIZER(pool->empty),
        .evictable = TAILQ_HEAD_INITIALIZER(pool->evictable),
        .unbacked = TAILQ_HEAD_INITIALIZER(pool->unbacked),
    };
    pool->page_size = (size_t)pool->planes * pool->plane_size;
}

bool page_pool_set_limits(struct page_pool *pool, size_t budget, size_t max_evictable, struct error *err)
{
    int max_count = pool->planes > 0 ? (int)MIN(budget / pool->page_size, MAX_PAGES) : 0;
    pool->slab_pages = MAX(MIN(max_count / MIN_SLABS, MAX_SLAB_PAGES), 1);
    pool->max_count = max_count / pool->slab_pages * pool->slab_pages;
    pool->max_evictable = (int)MIN(max_evictable, (size_t)pool->max_count);
    pool->bucket_count = (size_t)pool->max_evictable + 1;
    pool->all = memory_new((size_t)pool->max_count, sizeof *pool->all, err);
    pool->slabs = memory_new((size_t)(pool->max_count / pool->slab_pages), sizeof *pool->slabs, err);
    pool->buckets = memory_new(pool->bucket_count, sizeof(struct page *), err);
    return pool->all && pool->slabs && pool->buckets;
}

size_t page_pool_size_of(const struct page_pool *pool, int count)
{
    return (size_t)ROUND_UP(count, pool->slab_pages) * pool->page_size;
}

static size_t slab_size(const struct page_pool *pool)
{
    return page_pool_size_of(pool, pool->slab_pages);
}

static void release_slabs(struct page_pool *pool, int kept_pages)
{
    for (; pool->count > kept_pages; pool->count -= pool->slab_pages)
        memory_pool_remove_cache(pool->memory, pool->slabs[pool->count / pool->slab_pages - 1], slab_size(pool));
}

void page_pool_destroy(struct page_pool *pool)
{
    release_slabs(pool, 0);
    free(pool->all);
    free(pool->slabs);
    free(pool->buckets);
}

bool page_pool_add_slab(struct page_pool *pool)
{
    void *slab = pool->count < pool->max_count ? memory_pool_add_cache(pool->memory, slab_size(pool)) : NULL;
    if (!slab)
        return false;
    pool->slabs[pool->count / pool->slab_pages] = slab;
    for (int i = 0; i < pool->slab_pages; i++) {
        struct page *page = TAILQ_FIRST(&pool->unbacked);
        if (page)
            TAILQ_REMOVE(&pool->unbacked, page, link);
        else
            page = &pool->all[pool->initialized++];
        page->physical_index = pool->count++;
        TAILQ_INSERT_TAIL(&pool->empty, page, link);
    }
    return true;
}

size_t page_pool_plane_stride(const struct page_pool *pool)
{
    return (size_t)pool->slab_pages * pool->plane_size;
}

void *page_pool_address(const struct page_pool *pool, const struct page *page)
{
    return (char *)pool->slabs[page->physical_index / pool->slab_pages] +
           (size_t)(page->physical_index % pool->slab_pages) * pool->plane_size;
}

/* Returns a page as a tensor with a row for each plane, so that the device can copy it. */
static struct tensor as_tensor(const struct page_pool *pool, const struct page *page)
{
    return (struct tensor){page_pool_address(pool, page), DTYPE_F32, pool->planes,
                           (int)(pool->plane_size / sizeof(float)), page_pool_plane_stride(pool) / sizeof(float)};
}

void page_pool_copy(const struct page_pool *pool, const struct page *to, const struct page *from)
{
    copies_add(pool->copies, pool->memory, (struct copy){as_tensor(pool, to), as_tensor(pool, from)});
}

/* Returns the link in the hash table that points at the page with this key, or the NULL link where it would go. */
static struct page **find(const struct page_pool *pool, const struct page_key *key)
{
    uint64_t hash = random_at(key->cache_key, key->serial) + key->images;
    for (int i = 0; i < KV_PAGE; i++)
        hash = random_at(hash, (uint64_t)key->tokens[i]);
    struct page **link = &pool->buckets[hash % pool->bucket_count];
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0)
        link = &(*link)->next_in_bucket;
    return link;
}

/* Removes an evictable page from the hash table, which makes it empty. */
static void evict(struct page_pool *pool, struct page *page)
{
    *find(pool, &page->key) = page->next_in_bucket;
    page->serial = 0;
    if (page->cached_state)
        states_evict(pool->states, page->cached_state);
    TAILQ_REMOVE(&pool->evictable, page, link);
    TAILQ_INSERT_HEAD(&pool->empty, page, link);
    pool->evictable_count--;
}

static void mark_unbacked(struct page_pool *pool, struct page *page)
{
    TAILQ_REMOVE(&pool->empty, page, link);
    TAILQ_INSERT_HEAD(&pool->unbacked, page, link);
}

/* A referenced or published page in a slab that is to be freed moves into the memory of an empty page in a slab that
 * stays. */
void page_pool_shrink(struct page_pool *pool, int count)
{
    count = ROUND_UP(count, pool->slab_pages);
    if (count >= pool->count)
        return;
    while (pool->in_use + pool->evictable_count > count)
        evict(pool, TAILQ_FIRST(&pool->evictable));
    for (struct page *page = TAILQ_FIRST(&pool->empty), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->physical_index >= count)
            mark_unbacked(pool, page);
    }
    for (struct page *page = pool->all; page < pool->all + pool->initialized; page++) {
        if (page->physical_index < count || (page->references == 0 && !page->serial))
            continue;
        struct page *destination = TAILQ_FIRST(&pool->empty);
        page_pool_copy(pool, destination, page);
        page->physical_index = destination->physical_index;
        mark_unbacked(pool, destination);
    }
    release_slabs(pool, count);
}

struct page *page_pool_take(struct page_pool *pool)
{
    if (TAILQ_EMPTY(&pool->empty))
        evict(pool, TAILQ_FIRST(&pool->evictable));
    struct page *page = TAILQ_FIRST(&pool->empty);
    TAILQ_REMOVE(&pool->empty, page, link);
    return page;
}

bool page_pool_hold(struct page_pool *pool, struct page *page)
{
    if (page->references++ > 0)
        return false;
    pool->in_use++;
    if (page->serial) {
        TAILQ_REMOVE(&pool->evictable, page, link);
        pool->evictable_count--;
    }
    return true;
}

bool page_pool_drop(struct page_pool *pool, struct page *page)
{
    if (--page->references > 0)
        return false;
    pool->in_use--;
    if (!page->serial) {
        TAILQ_INSERT_HEAD(&pool->empty, page, link);
        return true;
    }
    TAILQ_INSERT_TAIL(&pool->evictable, page, link);
    if (++pool->evictable_count > pool->max_evictable)
        evict(pool, TAILQ_FIRST(&pool->evictable));
    return true;
}

struct page *page_pool_find(const struct page_pool *pool, const struct page_key *key)
{
    return *find(pool, key);
}

bool page_pool_publish(struct page_pool *pool, struct page *page, const struct page_key *key)
{
    struct page **link = find(pool, key);
    if (!*link && !page->serial) {
        page->key = *key;
        page->serial = ++pool->last_serial;
        page->next_in_bucket = NULL;
        *link = page;
    }
    return *link == page;
}

void page_pool_invalidate(struct page_pool *pool, uint64_t cache_key)
{
    for (struct page *page = TAILQ_FIRST(&pool->evictable), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->key.cache_key == cache_key)
            evict(pool, page);
    }
}
