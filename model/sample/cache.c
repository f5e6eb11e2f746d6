#include "model/sample/cache.h"

#define CACHED_STATES_DIVISOR 8 /* cached states may take the cache's budget divided by this */
#define MAX_CACHED_STATES ((size_t)1024)

bool cache_create(struct cache *cache, struct model *model, struct error *err)
{
    size_t budget = memory_pool_agree_limit(&model->pool, MIN(model->limits.kv_cache, model->pool.capacity));
    bool ok = pages_create(&cache->pages, model, budget, err);
    struct states *states = &cache->pages.states;
    states_create(states, model);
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
    return MIN(cache->budget, memory_pool_cache_limit(cache->pages.pool));
}

static size_t size_of(const struct cache *cache, int pages, int states)
{
    return pages_size_of(&cache->pages, pages) + (size_t)states * cache->pages.states.size;
}

size_t cache_in_use(const struct cache *cache)
{
    return size_of(cache, cache->pages.in_use, cache->pages.states.in_use);
}

size_t cache_min_size(const struct cache *cache, const struct sequence *sequence)
{
    bool copies_a_page = !sequence_is_prompt(sequence) && sequence->job->sequences[0].length % KV_PAGE > 0;
    return size_of(cache, CEIL_DIV(sequence->length, KV_PAGE) + copies_a_page, 2);
}

/* Frees slabs of pages, and then states, until the cache would fit in `limit` bytes even after growing to `min_pages`
 * and `min_states`. It does not shrink below those counts. */
static void trim(struct cache *cache, int min_pages, int min_states, size_t limit)
{
    struct pages *pages = &cache->pages;
    int count = MAX(pages->count, min_pages), states = MAX(pages->states.count, min_states);
    while (size_of(cache, count, states) > limit && count - pages->slab_pages >= min_pages)
        count -= pages->slab_pages;
    while (size_of(cache, count, states) > limit && states > min_states)
        states--;
    pages_shrink(pages, count);
    states_shrink(&pages->states, states);
}

void cache_shrink(struct cache *cache, size_t limit)
{
    trim(cache, cache->pages.in_use, cache->pages.states.in_use, limit);
}

static bool can_grow_by(const struct cache *cache, int pages, int states)
{
    return size_of(cache, cache->pages.count + pages, cache->pages.states.count + states) <= cache_limit(cache);
}

void cache_add_spare_state(struct cache *cache)
{
    struct states *states = &cache->pages.states;
    if (!states_has_empty(states) && states->count - states->in_use < cache->max_idle_states &&
        can_grow_by(cache, 0, 1))
        (void)states_add(states);
}

bool cache_reserve(struct cache *cache, const struct sequence *sequence, int spare)
{
    struct pages *pages = &cache->pages;
    struct states *states = &pages->states;
    int missing = pages_missing(sequence), page_count = pages->in_use + missing + spare;
    /* A prompt also reserves a state for its first completion. */
    int state_count = states->in_use + (pages_needs_state(pages, sequence) ? 1 + sequence_is_prompt(sequence) : 0);
    if (page_count > pages->count || state_count > states->count) {
        if (page_count > pages->max_count || size_of(cache, page_count, state_count) > cache_limit(cache))
            return false;
        trim(cache, page_count, state_count, cache_limit(cache));
    }
    while (pages->count < page_count)
        if (!pages_add_slab(pages))
            return false;
    while (states->count < state_count)
        if (!states_add(states))
            return false;

    /* While the limit allows, grow the cache instead of evicting cached prefixes. */
    while (pages->count - pages->in_use - pages->evictable_count < missing && can_grow_by(cache, 1, 0))
        if (!pages_add_slab(pages))
            break;
    if (pages_needs_state(pages, sequence))
        cache_add_spare_state(cache);
    return true;
}
