#include "model/sample/pages.h"

#include "base/random.h"
#include "collectives/collective.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MOST_PAGES ((size_t)1 << 22)
#define BUCKETS 8192
#define CHECKPOINT_INTERVAL 1024 /* tokens of a prompt */
#define REMEMBERED_SHARE 4       /* one page in so many may be kept for nobody */

/* All that a full page's content depends on. */
struct lineage {
    uint64_t cache_key, previous_serial;
    int32_t tokens[KV_PAGE];
};

struct page {
    int holders;
    uint64_t serial; /* never reused; 0 unless it is remembered */
    struct lineage lineage;
    struct state *checkpoint;
    struct page *next_in_bucket;
    TAILQ_ENTRY(page) link;
};

bool pages_create(struct pages *pages, const struct model *model, size_t budget, struct error *err)
{
    struct device *device = model->device;
    *pages = (struct pages){
        .device = device,
        .cache = {.layers = MAX(config_count(&model->config, BLOCK_ATTENTION, model->config.layers), 1),
                  .heads = model->slice.heads.keys,
                  .head_size = model->config.head_size},
        .unused = TAILQ_HEAD_INITIALIZER(pages->unused),
        .remembered = TAILQ_HEAD_INITIALIZER(pages->remembered),
    };
    bool has_states = states_create(&pages->states, model, budget / 2, err);
    budget /= pages->states.count > 0 ? 2 : 1;
    size_t page_size = device->kv_page_size(&pages->cache);
    pages->free_count = pages->cache.pages =
        collective_minimum(model->replica, (int)MIN(budget / page_size, MOST_PAGES));
    pages->cache.data = device->allocate(device, (size_t)pages->cache.pages * page_size, err);
    pages->all = memory_new((size_t)pages->cache.pages, sizeof *pages->all, err);
    pages->buckets = memory_new(BUCKETS, sizeof(struct page *), err);
    return collective_agree(model->replica, has_states && pages->cache.data && pages->all && pages->buckets, err) ||
           fail_within(err, "the KV cache (see --kv-cache-memory)");
}

void pages_destroy(struct pages *pages)
{
    if (pages->device)
        pages->device->release(pages->device, pages->cache.data);
    states_destroy(&pages->states);
    free(pages->all);
    free(pages->buckets);
}

/* Where the page of that lineage is linked, or would be. */
static struct page **find(const struct pages *pages, const struct lineage *lineage)
{
    uint64_t hash = random_at(lineage->cache_key, lineage->previous_serial);
    for (int i = 0; i < KV_PAGE; i++)
        hash = random_at(hash, (uint64_t)lineage->tokens[i]);
    struct page **place = &pages->buckets[hash % BUCKETS];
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

static void hold(struct pages *pages, struct sequence *sequence, struct page *page)
{
    if (page->holders == 0 && page->serial) {
        TAILQ_REMOVE(&pages->remembered, page, link);
        pages->remembered_count--;
    }
    pages->free_count -= page->holders++ == 0;
    sequence->pages[sequence->page_count++] = (int)(page - pages->all);
}

static struct page *take_empty(struct pages *pages)
{
    if (TAILQ_EMPTY(&pages->unused) && pages->touched < pages->cache.pages)
        return &pages->all[pages->touched++];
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

static bool lacks_state(const struct pages *pages, const struct sequence *sequence)
{
    return pages->states.count > 0 && !sequence->state;
}

/* A prompt leaves a state for its first sample. */
bool pages_suffice(const struct pages *pages, const struct sequence *sequence, int spare)
{
    return pages->free_count >= pages_missing(sequence) + spare &&
           (!lacks_state(pages, sequence) || pages->states.free_count > sequence_is_prompt(sequence));
}

int pages_next_stop(const struct pages *pages, const struct sequence *sequence)
{
    int stop = sequence->length;
    const int due[] = {sequence->branch, ROUND_UP(sequence->cached + 1, CHECKPOINT_INTERVAL), stop / KV_PAGE * KV_PAGE};
    for (size_t i = 0; pages->states.count > 0 && sequence_is_prompt(sequence) && i < COUNT_OF(due); i++)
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
    if (lacks_state(pages, sequence))
        sequence->state = states_take(&pages->states, forks ? prompt->state : NULL);
    if (forks)
        sequence->cached = prompt->length;
    if (forks && prompt->page_count > shared)
        pages->device->kv_copy_page(pages->device, &pages->cache, sequence->pages[shared], prompt->pages[shared]);
}

/* From the end, so that a prefix outlasts what follows it. */
void pages_release(struct pages *pages, struct sequence *sequence)
{
    while (sequence->page_count > 0) {
        struct page *page = &pages->all[sequence->pages[--sequence->page_count]];
        if (--page->holders > 0)
            continue;
        pages->free_count++;
        if (!page->serial) {
            TAILQ_INSERT_HEAD(&pages->unused, page, link);
            continue;
        }
        TAILQ_INSERT_TAIL(&pages->remembered, page, link);
        if (++pages->remembered_count > pages->cache.pages / REMEMBERED_SHARE)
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
        if (pages->states.count == 0 || (page->checkpoint && pages->states.free_count > 1)) {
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
