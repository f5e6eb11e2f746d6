#include "model/sample/pages.h"

#include "base/random.h"
#include "collectives/collective.h"
#include "model/sample/job_queues.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MAX_PAGES ((size_t)1 << 22)
#define MAX_SLAB_PAGES 64
#define MIN_SLABS 64               /* in a cache of full size, so that it grows and shrinks in small steps */
#define CACHED_STATE_INTERVAL 1024 /* tokens of a prompt from one cached state to the next */

/* On a CPU, other programs could use the memory, so evictable pages may be at most `max_count` divided by this. */
#define HOST_EVICTABLE_DIVISOR 4

/* A page's key in the prefix cache, which is all that a full page's content depends on. */
struct page_key {
    uint64_t cache_key;
    uint64_t previous_serial; /* of the page before it in its sequence, or 0 for the first page */
    int32_t tokens[KV_PAGE];
};

struct page {
    int physical_index; /* where its memory is, among the pages of all the slabs */
    int references;
    uint64_t serial; /* a number that is never reused, or 0 if the page is not in the prefix cache */
    struct page_key key;
    struct state_slot *cached_state; /* the recurrent state after the page's last token, or NULL */
    struct page *next_in_bucket;
    TAILQ_ENTRY(page) link;
};

bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err)
{
    struct cache_spec cache = shard_cache(&model->config, &model->shard);
    *pages = (struct pages){
        .pool = &model->pool,
        .plane_size = kv_plane_size(model->device->activations, MAX(cache.plane_width, 1)),
        .planes = MAX(cache.planes, 1),
        .empty = TAILQ_HEAD_INITIALIZER(pages->empty),
        .evictable = TAILQ_HEAD_INITIALIZER(pages->evictable),
        .unbacked = TAILQ_HEAD_INITIALIZER(pages->unbacked),
    };
    pages->page_size = (size_t)collective_maximum(model->replica, pages->planes) * pages->plane_size;
    int max_count = (int)MIN(budget / pages->page_size, MAX_PAGES);
    pages->slab_pages = MAX(MIN(max_count / MIN_SLABS, MAX_SLAB_PAGES), 1);
    pages->max_count = max_count / pages->slab_pages * pages->slab_pages;
    pages->max_evictable = device_is_gpu(model->device) ? pages->max_count : pages->max_count / HOST_EVICTABLE_DIVISOR;
    pages->bucket_count = (size_t)pages->max_evictable + 1;
    pages->all = memory_new((size_t)pages->max_count, sizeof *pages->all, err);
    pages->slabs = memory_new((size_t)(pages->max_count / pages->slab_pages), sizeof *pages->slabs, err);
    pages->buckets = memory_new(pages->bucket_count, sizeof(struct page *), err);
    return pages->all && pages->slabs && pages->buckets;
}

size_t pages_size_of(const struct pages *pages, int count)
{
    return (size_t)ROUND_UP(count, pages->slab_pages) * pages->page_size;
}

static size_t slab_size(const struct pages *pages)
{
    return pages_size_of(pages, pages->slab_pages);
}

static void release_slabs(struct pages *pages, int kept_pages)
{
    for (; pages->count > kept_pages; pages->count -= pages->slab_pages)
        memory_pool_remove_cache(pages->pool, pages->slabs[pages->count / pages->slab_pages - 1], slab_size(pages));
}

void pages_destroy(struct pages *pages)
{
    release_slabs(pages, 0);
    free(pages->all);
    free(pages->slabs);
    free(pages->buckets);
}

bool pages_add_slab(struct pages *pages)
{
    void *slab = pages->count < pages->max_count ? memory_pool_add_cache(pages->pool, slab_size(pages)) : NULL;
    if (!slab)
        return false;
    pages->slabs[pages->count / pages->slab_pages] = slab;
    for (int i = 0; i < pages->slab_pages; i++) {
        struct page *page = TAILQ_FIRST(&pages->unbacked);
        if (page)
            TAILQ_REMOVE(&pages->unbacked, page, link);
        else
            page = &pages->all[pages->initialized++];
        page->physical_index = pages->count++;
        TAILQ_INSERT_TAIL(&pages->empty, page, link);
    }
    return true;
}

size_t pages_plane_stride(const struct pages *pages)
{
    return (size_t)pages->slab_pages * pages->plane_size;
}

static void *address_of(const struct pages *pages, const struct page *page)
{
    return (char *)pages->slabs[page->physical_index / pages->slab_pages] +
           (size_t)(page->physical_index % pages->slab_pages) * pages->plane_size;
}

void pages_resolve_addresses(const struct pages *pages, struct sequence *sequence)
{
    for (int i = 0; i < sequence->page_count; i++)
        sequence->addresses[i] = address_of(pages, &pages->all[sequence->pages[i]]);
}

/* Returns a page as a tensor with a row for each plane, so that the device can copy it. */
static struct tensor as_tensor(const struct pages *pages, const struct page *page)
{
    return (struct tensor){address_of(pages, page), DTYPE_F32, pages->planes, (int)(pages->plane_size / sizeof(float)),
                           pages_plane_stride(pages) / sizeof(float)};
}

static void copy_page(const struct pages *pages, const struct page *to, const struct page *from)
{
    pages->pool->device->rows.copy(pages->pool->device, as_tensor(pages, to), as_tensor(pages, from));
}

/* Returns the link in the hash table that points at the page with this key, or the NULL link where it would go. */
static struct page **find(const struct pages *pages, const struct page_key *key)
{
    uint64_t hash = random_at(key->cache_key, key->previous_serial);
    for (int i = 0; i < KV_PAGE; i++)
        hash = random_at(hash, (uint64_t)key->tokens[i]);
    struct page **link = &pages->buckets[hash % pages->bucket_count];
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0)
        link = &(*link)->next_in_bucket;
    return link;
}

static struct page_key key_of(const struct pages *pages, const struct sequence *sequence, int index)
{
    struct page_key key = {sequence->job->cache_key, index > 0 ? pages->all[sequence->pages[index - 1]].serial : 0};
    for (int i = 0; i < KV_PAGE; i++)
        key.tokens[i] = sequence_token(sequence, index * KV_PAGE + i);
    return key;
}

/* Removes an evictable page from the prefix cache, which makes it empty. */
static void evict(struct pages *pages, struct page *page)
{
    *find(pages, &page->key) = page->next_in_bucket;
    page->serial = 0;
    if (page->cached_state)
        states_evict(&pages->states, page->cached_state);
    TAILQ_REMOVE(&pages->evictable, page, link);
    TAILQ_INSERT_HEAD(&pages->empty, page, link);
    pages->evictable_count--;
}

static void mark_unbacked(struct pages *pages, struct page *page)
{
    TAILQ_REMOVE(&pages->empty, page, link);
    TAILQ_INSERT_HEAD(&pages->unbacked, page, link);
}

/* A referenced or cached page in a slab that is to be freed moves into the memory of an empty page in a slab that
 * stays. */
void pages_shrink(struct pages *pages, int count)
{
    count = ROUND_UP(count, pages->slab_pages);
    if (count >= pages->count)
        return;
    while (pages->in_use + pages->evictable_count > count)
        evict(pages, TAILQ_FIRST(&pages->evictable));
    for (struct page *page = TAILQ_FIRST(&pages->empty), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->physical_index >= count)
            mark_unbacked(pages, page);
    }
    for (struct page *page = pages->all; page < pages->all + pages->initialized; page++) {
        if (page->physical_index < count || (page->references == 0 && !page->serial))
            continue;
        struct page *destination = TAILQ_FIRST(&pages->empty);
        copy_page(pages, destination, page);
        page->physical_index = destination->physical_index;
        mark_unbacked(pages, destination);
    }
    release_slabs(pages, count);
}

static void add_reference(struct pages *pages, struct sequence *sequence, struct page *page)
{
    if (page->references == 0 && page->serial) {
        TAILQ_REMOVE(&pages->evictable, page, link);
        pages->evictable_count--;
    }
    if (page->references++ == 0) {
        pages->in_use++;
        sequence->job->queue->cache_bytes += pages->page_size;
    }
    sequence->pages[sequence->page_count++] = (int)(page - pages->all);
}

static void take_state(struct pages *pages, struct sequence *sequence, const struct state_slot *source)
{
    sequence->state = states_take(&pages->states, source);
    sequence->job->queue->cache_bytes += pages->states.size;
}

/* Takes an empty page, after evicting the least recently used if there is none. */
static struct page *take_empty(struct pages *pages)
{
    if (TAILQ_EMPTY(&pages->empty))
        evict(pages, TAILQ_FIRST(&pages->evictable));
    struct page *page = TAILQ_FIRST(&pages->empty);
    TAILQ_REMOVE(&pages->empty, page, link);
    return page;
}

static int pages_to_share(const struct sequence *sequence)
{
    return sequence_is_prompt(sequence) ? 0 : sequence->job->sequences[0].length / KV_PAGE;
}

int pages_missing(const struct sequence *sequence)
{
    return CEIL_DIV(sequence->length, KV_PAGE) - MAX(sequence->page_count, pages_to_share(sequence));
}

bool pages_needs_state(const struct pages *pages, const struct sequence *sequence)
{
    return pages->states.size > 0 && !sequence->state;
}

int pages_segment_end(const struct pages *pages, const struct sequence *sequence)
{
    int end = sequence->length;
    /* A prompt's state is cached where the prompt leaves the cached prefix, at regular intervals, and after its last
     * full page. */
    const int due[] = {sequence->matched, ROUND_UP(sequence->computed + 1, CACHED_STATE_INTERVAL),
                       end / KV_PAGE * KV_PAGE};
    for (size_t i = 0; pages->states.size > 0 && sequence_is_prompt(sequence) && i < COUNT_OF(due); i++)
        end = due[i] > sequence->computed ? MIN(end, due[i]) : end;
    return end;
}

void pages_allocate(struct pages *pages, struct sequence *sequence)
{
    const struct sequence *prompt = sequence->job->sequences;
    bool forks = sequence->page_count == 0 && sequence != prompt;
    int shared = pages_to_share(sequence);
    while (sequence->page_count < shared)
        add_reference(pages, sequence, &pages->all[prompt->pages[sequence->page_count]]);
    while (sequence->page_count < CEIL_DIV(sequence->length, KV_PAGE))
        add_reference(pages, sequence, take_empty(pages));
    if (pages_needs_state(pages, sequence))
        take_state(pages, sequence, forks ? prompt->state : NULL);
    if (forks)
        sequence->computed = prompt->length;
    if (forks && prompt->page_count > shared)
        copy_page(pages, &pages->all[sequence->pages[shared]], &pages->all[prompt->pages[shared]]);
}

/* Pages are released from the last to the first, so that a prefix is evicted later than what follows it. */
void pages_release(struct pages *pages, struct sequence *sequence)
{
    while (sequence->page_count > 0) {
        struct page *page = &pages->all[sequence->pages[--sequence->page_count]];
        if (--page->references > 0)
            continue;
        pages->in_use--;
        sequence->job->queue->cache_bytes -= pages->page_size;
        if (!page->serial) {
            TAILQ_INSERT_HEAD(&pages->empty, page, link);
            continue;
        }
        TAILQ_INSERT_TAIL(&pages->evictable, page, link);
        if (++pages->evictable_count > pages->max_evictable)
            evict(pages, TAILQ_FIRST(&pages->evictable));
    }
    if (sequence->state) {
        states_release(&pages->states, sequence->state);
        sequence->job->queue->cache_bytes -= pages->states.size;
    }
    sequence->state = NULL;
    sequence->computed = sequence->chosen_rows = 0;
}

/* A recurrent model can resume only from the last matching page that has a cached state, and only if another slot is
 * idle to take a copy of that state. It then writes the later matching pages again, with the same bits that they
 * already have. */
void pages_match_prefix(struct pages *pages, struct sequence *prompt, int length)
{
    const struct state_slot *cached_state = NULL;
    for (prompt->matched = 0; prompt->matched + KV_PAGE <= length;) {
        struct page_key key = key_of(pages, prompt, prompt->page_count);
        struct page *page = *find(pages, &key);
        if (!page)
            break;
        add_reference(pages, prompt, page);
        prompt->matched += KV_PAGE;
        if (pages->states.size == 0 || (page->cached_state && pages->states.count - pages->states.in_use > 1)) {
            prompt->computed = prompt->matched;
            cached_state = page->cached_state;
        }
    }
    if (cached_state)
        take_state(pages, prompt, cached_state);
}

void pages_add_to_prefix_cache(struct pages *pages, const struct sequence *sequence, int computed_before)
{
    struct page *page = NULL;
    for (int index = computed_before / KV_PAGE; index < sequence->computed / KV_PAGE; index++) {
        struct page_key key = key_of(pages, sequence, index);
        struct page **link = find(pages, &key);
        page = &pages->all[sequence->pages[index]];
        if (*link == page)
            continue;
        /* An equal page is cached already, or the page before is not cached and so has no serial to refer to. */
        if (*link || (index > 0 && !key.previous_serial))
            return;
        page->key = key;
        page->serial = ++pages->last_serial;
        page->next_in_bucket = NULL;
        *link = page;
    }
    if (page && !page->cached_state && sequence->state && sequence_is_prompt(sequence) &&
        sequence->computed % KV_PAGE == 0)
        states_cache_copy(&pages->states, sequence->state, &page->cached_state);
}

void pages_invalidate_prefixes(struct pages *pages, uint64_t cache_key)
{
    for (struct page *page = TAILQ_FIRST(&pages->evictable), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->key.cache_key == cache_key)
            evict(pages, page);
    }
}
