#include "model/sample/cache.h"

#define CACHED_STATES_DIVISOR 8 /* cached states may take the cache's budget divided by this */
#define MAX_CACHED_STATES ((size_t)1024)

bool cache_create(struct cache *cache, struct model *model, struct error *err)
{
    size_t budget = memory_pool_agree_limit(&model->pool, MIN(model->limits.kv_cache, model->pool.capacity));
    bool ok = pages_create(&cache->pages, model, budget, err);
    struct states *states = &cache->pages.states;
    states_create(states, model, &cache->pages.copies);
    /* However small the budget, it must hold one state for a job's prompt and one for a completion. */
    cache->budget = states->size > 0 ? MAX(budget, budget / 2 + 2 * states->size) : budget;
    cache->max_idle_states =
        states->size > 0 ? (int)MIN(CEIL_DIV(budget / CACHED_STATES_DIVISOR, states->size), MAX_CACHED_STATES) + 1 : 0;
    return collective_agree(model->replica, ok, err) || fail_within(err, "the KV cache");
}

void cache_destroy(struct cache *cache)
{
    states_shrink(&cache->pages.states, 0);
    pages_destroy(&cache->pages);
}

size_t cache_limit(const struct cache *cache)
{
    return MIN(cache->budget, memory_pool_cache_limit(cache->pages.states.pool));
}

/* An amount of the cache. */
struct cache_counts {
    struct page_counts pages;
    int states;
};

static size_t size_of(const struct cache *cache, struct cache_counts counts)
{
    return pages_size_of(&cache->pages, counts.pages) + (size_t)counts.states * cache->pages.states.size;
}

static struct cache_counts counts_allocated(const struct cache *cache)
{
    const struct page_pool *pools = cache->pages.pools;
    return (struct cache_counts){{{pools[PAGE_FULL].count, pools[PAGE_WINDOW].count}}, cache->pages.states.count};
}

static struct cache_counts counts_in_use(const struct cache *cache)
{
    const struct page_pool *pools = cache->pages.pools;
    return (struct cache_counts){{{pools[PAGE_FULL].in_use, pools[PAGE_WINDOW].in_use}}, cache->pages.states.in_use};
}

size_t cache_in_use(const struct cache *cache)
{
    return size_of(cache, counts_in_use(cache));
}

size_t cache_min_size(const struct cache *cache, const struct sequence *sequence)
{
    const struct sequence *prompt = sequence->job->sequences;
    struct cache_counts counts = {pages_needed(&cache->pages, sequence), 2};
    if (sequence != prompt) {
        /* The prompt keeps its partly filled page, and the window pages that the completion has given up. */
        const struct page_table *kept = &prompt->tables[PAGE_WINDOW];
        int first_shared = MAX(sequence->tables[PAGE_WINDOW].first, kept->first);
        counts.pages.of[PAGE_FULL] += prompt->length % KV_PAGE > 0;
        counts.pages.of[PAGE_WINDOW] += kept->end - kept->first;
        counts.pages.of[PAGE_WINDOW] -= MAX(MIN(prompt->length / KV_PAGE, kept->end) - first_shared, 0);
    }
    return size_of(cache, counts);
}

/* Frees slabs of window pages, then of full pages, and then states, until the cache would fit in `limit` bytes even
 * after growing to `minimum`. It does not shrink below that. */
static void trim(struct cache *cache, struct cache_counts minimum, size_t limit)
{
    struct pages *pages = &cache->pages;
    struct cache_counts counts = counts_allocated(cache);
    counts.states = MAX(counts.states, minimum.states);
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        counts.pages.of[kind] = MAX(counts.pages.of[kind], minimum.pages.of[kind]);
    for (int kind = PAGE_KINDS - 1; kind >= 0; kind--) {
        struct page_pool *pool = &pages->pools[kind];
        while (size_of(cache, counts) > limit && counts.pages.of[kind] - pool->slab_pages >= minimum.pages.of[kind])
            counts.pages.of[kind] -= pool->slab_pages;
        page_pool_shrink(pool, counts.pages.of[kind]);
    }
    while (size_of(cache, counts) > limit && counts.states > minimum.states)
        counts.states--;
    states_shrink(&pages->states, counts.states);
}

void cache_shrink(struct cache *cache, size_t limit)
{
    trim(cache, counts_in_use(cache), limit);
}

static bool can_grow_by(const struct cache *cache, size_t size)
{
    return size_of(cache, counts_allocated(cache)) + size <= cache_limit(cache);
}

void cache_add_spare_state(struct cache *cache)
{
    struct states *states = &cache->pages.states;
    if (!states_has_empty(states) && states->count - states->in_use < cache->max_idle_states &&
        can_grow_by(cache, states->size))
        (void)states_add(states);
}

/* Makes the cache at least as large as `minimum`, or returns false. */
static bool grow(struct cache *cache, struct cache_counts minimum)
{
    struct pages *pages = &cache->pages;
    struct cache_counts now = counts_allocated(cache);
    if (minimum.pages.of[PAGE_FULL] <= now.pages.of[PAGE_FULL] &&
        minimum.pages.of[PAGE_WINDOW] <= now.pages.of[PAGE_WINDOW] && minimum.states <= now.states)
        return true;
    if (!pages_allow(pages, minimum.pages) || size_of(cache, minimum) > cache_limit(cache))
        return false;
    trim(cache, minimum, cache_limit(cache));
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        while (pages->pools[kind].count < minimum.pages.of[kind])
            if (!page_pool_add_slab(&pages->pools[kind]))
                return false;
    while (pages->states.count < minimum.states)
        if (!states_add(&pages->states))
            return false;
    return true;
}

struct page_counts cache_pages_wanted(const struct cache *cache, const struct sequence *sequence, int spare)
{
    struct page_counts wanted = pages_missing(&cache->pages, sequence);
    wanted.of[PAGE_FULL] += spare;
    wanted.of[PAGE_WINDOW] += cache->pages.window > 0 ? spare : 0;
    return wanted;
}

bool cache_reserve(struct cache *cache, const struct sequence *sequence, int spare)
{
    struct pages *pages = &cache->pages;
    struct page_counts missing = pages_missing(pages, sequence), wanted = cache_pages_wanted(cache, sequence, spare);
    struct cache_counts minimum = counts_in_use(cache);
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        minimum.pages.of[kind] += wanted.of[kind];
    /* A prompt also reserves a state for its first completion. */
    minimum.states += pages_needs_state(pages, sequence) ? 1 + sequence_is_prompt(sequence) : 0;
    if (!grow(cache, minimum))
        return false;

    /* While the limit allows, grow the cache instead of evicting cached prefixes. */
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++) {
        struct page_pool *pool = &pages->pools[kind];
        while (pool->count - pool->in_use - pool->evictable_count < missing.of[kind] &&
               can_grow_by(cache, page_pool_size_of(pool, 1)))
            if (!page_pool_add_slab(pool))
                break;
    }
    if (pages_needs_state(pages, sequence))
        cache_add_spare_state(cache);
    return true;
}
