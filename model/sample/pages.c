#include "model/sample/pages.h"

#include "model/sample/job_queues.h"

#define CACHED_STATE_INTERVAL 1024 /* tokens of a prompt from one cached state to the next */

/* On a CPU, other programs could use the memory, so evictable pages may take at most the budget divided by this. */
#define HOST_EVICTABLE_DIVISOR 4

/* Enough rows to keep the device busy with one prompt. */
#define CPU_WINDOW_STEP 512
#define GPU_WINDOW_STEP 2048

bool pages_create(struct pages *pages, struct model *model, size_t budget, struct error *err)
{
    struct cache_spec full = shard_cache(&model->config, &model->shard),
                      windowed = shard_window_cache(&model->config, &model->shard);
    bool on_gpu = device_is_gpu(model->device);
    struct page_pool *pools = pages->pools;
    *pages = (struct pages){.window = windowed.window, .window_step = on_gpu ? GPU_WINDOW_STEP : CPU_WINDOW_STEP};
    /* The prefix cache needs full pages even if no layer does. */
    page_pool_init(&pools[PAGE_FULL], model, &pages->copies, &pages->states, MAX(full.planes, 1),
                   MAX(full.plane_width, 1));
    page_pool_init(&pools[PAGE_WINDOW], model, &pages->copies, &pages->states, windowed.planes, full.plane_width);
    size_t max_evictable =
        budget / (pools[PAGE_FULL].page_size + pools[PAGE_WINDOW].page_size) / (on_gpu ? 1 : HOST_EVICTABLE_DIVISOR);
    return page_pool_set_limits(&pools[PAGE_FULL], budget, max_evictable, err) &&
           page_pool_set_limits(&pools[PAGE_WINDOW], budget, max_evictable, err);
}

void pages_destroy(struct pages *pages)
{
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        page_pool_destroy(&pages->pools[kind]);
}

size_t pages_size_of(const struct pages *pages, struct page_counts counts)
{
    return page_pool_size_of(&pages->pools[PAGE_FULL], counts.of[PAGE_FULL]) +
           page_pool_size_of(&pages->pools[PAGE_WINDOW], counts.of[PAGE_WINDOW]);
}

bool pages_allow(const struct pages *pages, struct page_counts counts)
{
    return counts.of[PAGE_FULL] <= pages->pools[PAGE_FULL].max_count &&
           counts.of[PAGE_WINDOW] <= pages->pools[PAGE_WINDOW].max_count;
}

static struct page *page_at(const struct pages *pages, const struct sequence *sequence, enum page_kind kind, int index)
{
    return &pages->pools[kind].all[sequence->tables[kind].pages[index]];
}

void pages_list_addresses(const struct pages *pages, const struct sequence *sequence, enum page_kind kind, int count,
                          void **out)
{
    for (int i = 0; i < count; i++)
        out[i] = i < sequence->tables[kind].first
                     ? NULL
                     : page_pool_address(&pages->pools[kind], page_at(pages, sequence, kind, i));
}

static void append_page(struct pages *pages, struct sequence *sequence, enum page_kind kind, struct page *page)
{
    struct page_pool *pool = &pages->pools[kind];
    struct page_table *table = &sequence->tables[kind];
    if (page_pool_hold(pool, page))
        sequence->job->queue->cache_bytes += pool->page_size;
    table->pages[table->end++] = (int)(page - pool->all);
}

static void drop_page(struct pages *pages, struct sequence *sequence, enum page_kind kind, int index)
{
    if (page_pool_drop(&pages->pools[kind], page_at(pages, sequence, kind, index)))
        sequence->job->queue->cache_bytes -= pages->pools[kind].page_size;
}

static void take_state(struct pages *pages, struct sequence *sequence, const struct state_slot *source)
{
    sequence->state = states_take(&pages->states, source);
    sequence->job->queue->cache_bytes += pages->states.size;
}

/* Returns the index of the first window page that the token at `position` attends to. */
static int first_window_page(const struct pages *pages, int position)
{
    return window_start(pages->window, position) / KV_PAGE;
}

/* Returns whether the sequence is a completion that is about to start from its prompt's pages. */
static bool forks(const struct sequence *sequence)
{
    return !sequence_has_pages(sequence) && !sequence_is_prompt(sequence);
}

static int next_position(const struct sequence *sequence)
{
    return forks(sequence) ? sequence->job->sequences[0].length : sequence->computed;
}

/* Returns the position after the last that the sequence's next step may compute. */
static int step_end(const struct pages *pages, const struct sequence *sequence)
{
    return pages->window > 0 ? MIN(sequence->length, next_position(sequence) + pages->window_step) : sequence->length;
}

/* Returns the indexes of the pages of one kind that the sequence needs for its next step. */
static struct range needed_range(const struct pages *pages, const struct sequence *sequence, enum page_kind kind)
{
    if (kind == PAGE_FULL || pages->window == 0)
        return range_whole(kind == PAGE_FULL ? CEIL_DIV(sequence->length, KV_PAGE) : 0);
    int first = first_window_page(pages, next_position(sequence));
    return (struct range){first, CEIL_DIV(step_end(pages, sequence), KV_PAGE) - first};
}

struct page_counts pages_needed(const struct pages *pages, const struct sequence *sequence)
{
    return (struct page_counts){
        {needed_range(pages, sequence, PAGE_FULL).count, needed_range(pages, sequence, PAGE_WINDOW).count}};
}

struct page_counts pages_missing(const struct pages *pages, const struct sequence *sequence)
{
    struct page_counts missing;
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++) {
        struct range needed = needed_range(pages, sequence, kind);
        int end = forks(sequence) ? next_position(sequence) / KV_PAGE : sequence->tables[kind].end;
        missing.of[kind] = MAX(needed.first + needed.count - end, 0);
    }
    return missing;
}

bool pages_needs_state(const struct pages *pages, const struct sequence *sequence)
{
    return pages->states.size > 0 && !sequence->state;
}

int pages_segment_end(const struct pages *pages, const struct sequence *sequence)
{
    int end = step_end(pages, sequence);
    /* A prompt's state is cached where the prompt leaves the cached prefix, at regular intervals, and after its last
     * full page. */
    const int due[] = {sequence->matched, ROUND_UP(sequence->computed + 1, CACHED_STATE_INTERVAL),
                       sequence->length / KV_PAGE * KV_PAGE};
    for (size_t i = 0; pages->states.size > 0 && sequence_is_prompt(sequence) && i < COUNT_OF(due); i++)
        end = due[i] > sequence->computed ? MIN(end, due[i]) : end;
    return end;
}

/* Gives a completion its prompt's filled pages of one kind, and a copy of the page that is only partly filled. */
static void fork_pages(struct pages *pages, struct sequence *completion, enum page_kind kind)
{
    const struct sequence *prompt = completion->job->sequences;
    struct page_table *table = &completion->tables[kind];
    table->first = table->end = prompt->tables[kind].first;
    while (table->end < prompt->tables[kind].end) {
        struct page *original = page_at(pages, prompt, kind, table->end);
        struct page *page = table->end < prompt->length / KV_PAGE ? original : page_pool_take(&pages->pools[kind]);
        if (page != original)
            page_pool_copy(&pages->pools[kind], page, original);
        append_page(pages, completion, kind, page);
    }
}

void pages_allocate(struct pages *pages, struct sequence *sequence)
{
    bool is_fork = forks(sequence);
    if (pages_needs_state(pages, sequence))
        take_state(pages, sequence, is_fork ? sequence->job->sequences[0].state : NULL);
    sequence->computed = next_position(sequence);
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++) {
        struct range needed = needed_range(pages, sequence, kind);
        if (is_fork)
            fork_pages(pages, sequence, kind);
        while (sequence->tables[kind].end < needed.first + needed.count)
            append_page(pages, sequence, kind, page_pool_take(&pages->pools[kind]));
    }
}

/* Pages are released from the last to the first, so that a prefix is evicted later than what follows it. */
void pages_release(struct pages *pages, struct sequence *sequence)
{
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++) {
        struct page_table *table = &sequence->tables[kind];
        while (table->end > table->first)
            drop_page(pages, sequence, kind, --table->end);
        table->first = table->end = 0;
    }
    if (sequence->state) {
        states_release(&pages->states, sequence->state);
        sequence->job->queue->cache_bytes -= pages->states.size;
    }
    sequence->state = NULL;
    sequence->computed = sequence->chosen_rows = 0;
}

static struct page_key full_key(const struct pages *pages, const struct sequence *sequence, int index)
{
    struct page_key key = {sequence->job->cache_key,
                           index > 0 ? page_at(pages, sequence, PAGE_FULL, index - 1)->serial : 0,
                           input_images_hash(sequence->job->sampling.images, index * KV_PAGE, (index + 1) * KV_PAGE)};
    for (int i = 0; i < KV_PAGE; i++)
        key.tokens[i] = sequence_token(sequence, index * KV_PAGE + i);
    return key;
}

static struct page_key window_key(const struct page *full)
{
    return (struct page_key){full->key.cache_key, full->serial};
}

static struct page *find_window_page(const struct pages *pages, const struct page *full)
{
    struct page_key key = window_key(full);
    return page_pool_find(&pages->pools[PAGE_WINDOW], &key);
}

/* A prompt resumes after the last matching page at which it has all else that it needs: the window pages before that
 * position, and in a recurrent model a cached state and an idle slot to take a copy of it. It then writes the later
 * matching pages again, with the same bits that they already have. */
void pages_match_prefix(struct pages *pages, struct sequence *prompt, int length)
{
    const struct state_slot *cached_state = NULL;
    int window_cached_from = 0; /* the window pages from this index on are all cached */
    for (prompt->matched = 0; prompt->matched + KV_PAGE <= length;) {
        struct page_key key = full_key(pages, prompt, prompt->matched / KV_PAGE);
        struct page *page = page_pool_find(&pages->pools[PAGE_FULL], &key);
        if (!page)
            break;
        append_page(pages, prompt, PAGE_FULL, page);
        prompt->matched += KV_PAGE;
        if (pages->window > 0 && !find_window_page(pages, page))
            window_cached_from = prompt->matched / KV_PAGE;
        bool has_state =
            pages->states.size == 0 || (page->cached_state && pages->states.count - pages->states.in_use > 1);
        if (has_state && window_cached_from <= first_window_page(pages, prompt->matched)) {
            prompt->computed = prompt->matched;
            cached_state = page->cached_state;
        }
    }
    if (cached_state)
        take_state(pages, prompt, cached_state);
    if (pages->window == 0)
        return;
    struct page_table *table = &prompt->tables[PAGE_WINDOW];
    for (table->first = table->end = first_window_page(pages, prompt->computed);
         table->end < prompt->computed / KV_PAGE;)
        append_page(pages, prompt, PAGE_WINDOW, find_window_page(pages, page_at(pages, prompt, PAGE_FULL, table->end)));
}

static void add_to_prefix_cache(struct pages *pages, const struct sequence *sequence, int computed_before)
{
    struct page *page = NULL;
    for (int index = computed_before / KV_PAGE; index < sequence->computed / KV_PAGE; index++) {
        struct page_key key = full_key(pages, sequence, index);
        page = page_at(pages, sequence, PAGE_FULL, index);
        /* The page before may not be cached, and so have no serial to refer to. Or an equal page is cached already. */
        if ((index > 0 && !key.serial) || !page_pool_publish(&pages->pools[PAGE_FULL], page, &key))
            return;
        key = window_key(page);
        if (pages->window > 0)
            page_pool_publish(&pages->pools[PAGE_WINDOW], page_at(pages, sequence, PAGE_WINDOW, index), &key);
    }
    if (page && !page->cached_state && sequence->state && sequence_is_prompt(sequence) &&
        sequence->computed % KV_PAGE == 0)
        states_cache_copy(&pages->states, sequence->state, &page->cached_state);
}

void pages_advance(struct pages *pages, struct sequence *sequence, int computed_before)
{
    struct page_table *table = &sequence->tables[PAGE_WINDOW];
    add_to_prefix_cache(pages, sequence, computed_before);
    while (table->first < MIN(first_window_page(pages, sequence->computed), table->end))
        drop_page(pages, sequence, PAGE_WINDOW, table->first++);
}

void pages_invalidate_prefixes(struct pages *pages, uint64_t cache_key)
{
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        page_pool_invalidate(&pages->pools[kind], cache_key);
}
