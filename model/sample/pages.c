#include "model/sample/pages.h"

#include "base/random.h"
#include "collectives/collective.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MOST_PAGES ((size_t)1 << 22)
#define MOST_SLAB_PAGES 64
#define LEAST_SLABS 64           /* in a full cache, so that it can grow and shrink in small steps */
#define CHECKPOINT_INTERVAL 1024 /* tokens of a prompt */

/* In a host's memory, which other programs could use, only one page in so many may be kept for nobody. */
#define REMEMBERED_SHARE_ON_HOST 4

/* All that a full page's content depends on. */
struct lineage {
    uint64_t cache_key, previous_serial;
    int32_t tokens[KV_PAGE];
};

struct page {
    int place; /* among the pages of all the slabs */
    int holders;
    uint64_t serial; /* never reused; 0 unless it is remembered */
    struct lineage lineage;
    struct state *checkpoint;
    struct page *next_in_bucket;
    TAILQ_ENTRY(page) link;
};

bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err)
{
    const struct model_config *config = &model->config;
    *pages = (struct pages){
        .pool = &model->pool,
        .plane_size = kv_plane_size(model->device->activations, config->head_size),
        .planes = 2 * MAX(config_count(config, BLOCK_ATTENTION, config->layers), 1) * model->shard.heads.keys,
        .unused = TAILQ_HEAD_INITIALIZER(pages->unused),
        .remembered = TAILQ_HEAD_INITIALIZER(pages->remembered),
        .retired = TAILQ_HEAD_INITIALIZER(pages->retired),
    };
    pages->page_size = (size_t)-collective_minimum(model->replica, -pages->planes) * pages->plane_size;
    int most = (int)MIN(budget / pages->page_size, MOST_PAGES);
    pages->slab_pages = MAX(MIN(most / LEAST_SLABS, MOST_SLAB_PAGES), 1);
    pages->most = most / pages->slab_pages * pages->slab_pages;
    pages->most_remembered = model->device->memory ? pages->most : pages->most / REMEMBERED_SHARE_ON_HOST;
    pages->bucket_count = (size_t)pages->most_remembered + 1;
    pages->all = memory_new((size_t)pages->most, sizeof *pages->all, err);
    pages->slabs = memory_new((size_t)(pages->most / pages->slab_pages), sizeof *pages->slabs, err);
    pages->buckets = memory_new(pages->bucket_count, sizeof(struct page *), err);
    return pages->all && pages->slabs && pages->buckets;
}

size_t pages_size_of(const struct pages *pages, int count)
{
    return (size_t)ROUND_UP(count, pages->slab_pages) * pages->page_size;
}

static void release_slabs(struct pages *pages, int kept_pages)
{
    for (; pages->count > kept_pages; pages->count -= pages->slab_pages)
        memory_pool_remove_cache(pages->pool, pages->slabs[pages->count / pages->slab_pages - 1],
                                 pages_size_of(pages, 1));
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
    void *slab = pages->count < pages->most ? memory_pool_add_cache(pages->pool, pages_size_of(pages, 1)) : NULL;
    if (!slab)
        return false;
    pages->slabs[pages->count / pages->slab_pages] = slab;
    for (int i = 0; i < pages->slab_pages; i++) {
        struct page *page = TAILQ_FIRST(&pages->retired);
        if (page)
            TAILQ_REMOVE(&pages->retired, page, link);
        else
            page = &pages->all[pages->touched++];
        page->place = pages->count++;
        TAILQ_INSERT_TAIL(&pages->unused, page, link);
    }
    return true;
}

size_t pages_plane_stride(const struct pages *pages)
{
    return (size_t)pages->slab_pages * pages->plane_size;
}

static void *address_of(const struct pages *pages, const struct page *page)
{
    return (char *)pages->slabs[page->place / pages->slab_pages] +
           (size_t)(page->place % pages->slab_pages) * pages->plane_size;
}

void pages_locate(const struct pages *pages, struct sequence *sequence)
{
    for (int i = 0; i < sequence->page_count; i++)
        sequence->addresses[i] = address_of(pages, &pages->all[sequence->pages[i]]);
}

/* A row for each of its planes. */
static struct tensor as_tensor(const struct pages *pages, const struct page *page)
{
    return (struct tensor){address_of(pages, page), DTYPE_F32, pages->planes, (int)(pages->plane_size / sizeof(float)),
                           pages_plane_stride(pages) / sizeof(float)};
}

static void copy_page(const struct pages *pages, const struct page *to, const struct page *from)
{
    pages->pool->device->rows.copy(pages->pool->device, as_tensor(pages, to), as_tensor(pages, from));
}

/* Where the page of that lineage is linked, or would be. */
static struct page **find(const struct pages *pages, const struct lineage *lineage)
{
    uint64_t hash = random_at(lineage->cache_key, lineage->previous_serial);
    for (int i = 0; i < KV_PAGE; i++)
        hash = random_at(hash, (uint64_t)lineage->tokens[i]);
    struct page **place = &pages->buckets[hash % pages->bucket_count];
    while (*place && memcmp(&(*place)->lineage, lineage, sizeof *lineage) != 0)
        place = &(*place)->next_in_bucket;
    return place;
}

static struct lineage lineage_of(const struct pages *pages, const struct sequence *sequence, int index)
{
    struct lineage lineage = {sequence->job->cache_key, index > 0 ? pages->all[sequence->pages[index - 1]].serial : 0};
    for (int i = 0; i < KV_PAGE; i++)
        lineage.tokens[i] = sequence_token(sequence, index * KV_PAGE + i);
    return lineage;
}

static void forget(struct pages *pages, struct page *page)
{
    *find(pages, &page->lineage) = page->next_in_bucket;
    page->serial = 0;
    if (page->checkpoint)
        states_forget(&pages->states, page->checkpoint);
    TAILQ_REMOVE(&pages->remembered, page, link);
    TAILQ_INSERT_HEAD(&pages->unused, page, link);
    pages->remembered_count--;
}

static void retire(struct pages *pages, struct page *page)
{
    TAILQ_REMOVE(&pages->unused, page, link);
    TAILQ_INSERT_HEAD(&pages->retired, page, link);
}

/* The pages in the slabs that go change places with unused ones in those that stay. */
void pages_shrink(struct pages *pages, int count)
{
    count = ROUND_UP(count, pages->slab_pages);
    if (count >= pages->count)
        return;
    while (pages->held + pages->remembered_count > count)
        forget(pages, TAILQ_FIRST(&pages->remembered));
    for (struct page *page = TAILQ_FIRST(&pages->unused), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->place >= count)
            retire(pages, page);
    }
    for (struct page *page = pages->all; page < pages->all + pages->touched; page++) {
        if (page->place < count || (page->holders == 0 && !page->serial))
            continue;
        struct page *room = TAILQ_FIRST(&pages->unused);
        copy_page(pages, room, page);
        page->place = room->place;
        retire(pages, room);
    }
    release_slabs(pages, count);
}

static void hold(struct pages *pages, struct sequence *sequence, struct page *page)
{
    if (page->holders == 0 && page->serial) {
        TAILQ_REMOVE(&pages->remembered, page, link);
        pages->remembered_count--;
    }
    pages->held += page->holders++ == 0;
    sequence->pages[sequence->page_count++] = (int)(page - pages->all);
}

static struct page *take_empty(struct pages *pages)
{
    if (TAILQ_EMPTY(&pages->unused))
        forget(pages, TAILQ_FIRST(&pages->remembered));
    struct page *page = TAILQ_FIRST(&pages->unused);
    TAILQ_REMOVE(&pages->unused, page, link);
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

bool pages_lacks_state(const struct pages *pages, const struct sequence *sequence)
{
    return pages->states.size > 0 && !sequence->state;
}

int pages_next_stop(const struct pages *pages, const struct sequence *sequence)
{
    int stop = sequence->length;
    const int due[] = {sequence->branch, ROUND_UP(sequence->cached + 1, CHECKPOINT_INTERVAL), stop / KV_PAGE * KV_PAGE};
    for (size_t i = 0; pages->states.size > 0 && sequence_is_prompt(sequence) && i < COUNT_OF(due); i++)
        stop = due[i] > sequence->cached ? MIN(stop, due[i]) : stop;
    return stop;
}

void pages_grow(struct pages *pages, struct sequence *sequence)
{
    const struct sequence *prompt = sequence->job->sequences;
    bool forks = sequence->page_count == 0 && sequence != prompt;
    int shared = pages_to_share(sequence);
    while (sequence->page_count < shared)
        hold(pages, sequence, &pages->all[prompt->pages[sequence->page_count]]);
    while (sequence->page_count < CEIL_DIV(sequence->length, KV_PAGE))
        hold(pages, sequence, take_empty(pages));
    if (pages_lacks_state(pages, sequence))
        sequence->state = states_take(&pages->states, forks ? prompt->state : NULL);
    if (forks)
        sequence->cached = prompt->length;
    if (forks && prompt->page_count > shared)
        copy_page(pages, &pages->all[sequence->pages[shared]], &pages->all[prompt->pages[shared]]);
}

/* From the end, so that a prefix outlasts what follows it. */
void pages_release(struct pages *pages, struct sequence *sequence)
{
    while (sequence->page_count > 0) {
        struct page *page = &pages->all[sequence->pages[--sequence->page_count]];
        if (--page->holders > 0)
            continue;
        pages->held--;
        if (!page->serial) {
            TAILQ_INSERT_HEAD(&pages->unused, page, link);
            continue;
        }
        TAILQ_INSERT_TAIL(&pages->remembered, page, link);
        if (++pages->remembered_count > pages->most_remembered)
            forget(pages, TAILQ_FIRST(&pages->remembered));
    }
    if (sequence->state)
        states_release(&pages->states, sequence->state);
    sequence->state = NULL;
    sequence->cached = 0;
}

/* A recurrent model goes on from the last checkpoint. It then writes the later pages again, with the bits they have. */
void pages_recall(struct pages *pages, struct sequence *prompt, int length)
{
    const struct state *checkpoint = NULL;
    for (prompt->branch = 0; prompt->branch + KV_PAGE <= length;) {
        struct lineage lineage = lineage_of(pages, prompt, prompt->page_count);
        struct page *page = *find(pages, &lineage);
        if (!page)
            break;
        hold(pages, prompt, page);
        prompt->branch += KV_PAGE;
        if (pages->states.size == 0 || (page->checkpoint && pages->states.count - pages->states.held > 1)) {
            prompt->cached = prompt->branch;
            checkpoint = page->checkpoint;
        }
    }
    if (checkpoint)
        prompt->state = states_take(&pages->states, checkpoint);
}

void pages_remember(struct pages *pages, const struct sequence *sequence, int before)
{
    struct page *page = NULL;
    for (int index = before / KV_PAGE; index < sequence->cached / KV_PAGE; index++) {
        struct lineage lineage = lineage_of(pages, sequence, index);
        struct page **place = find(pages, &lineage);
        page = &pages->all[sequence->pages[index]];
        if (*place == page)
            continue;
        if (*place || (index > 0 && !lineage.previous_serial))
            return;
        page->lineage = lineage;
        page->serial = ++pages->serials;
        page->next_in_bucket = NULL;
        *place = page;
    }
    if (page && !page->checkpoint && sequence->state && sequence_is_prompt(sequence) && sequence->cached % KV_PAGE == 0)
        states_checkpoint(&pages->states, sequence->state, &page->checkpoint);
}

void pages_forget(struct pages *pages, uint64_t cache_key)
{
    for (struct page *page = TAILQ_FIRST(&pages->remembered), *next; page; page = next) {
        next = TAILQ_NEXT(page, link);
        if (page->lineage.cache_key == cache_key)
            forget(pages, page);
    }
}
