#include "model/sample/step_scheduler.h"

#include "base/log.h"
#include "base/text.h"
#include "model/sample/graphs.h"
#include "model/sample/preemption.h"
#include "model/transformer/unembed.h"

#include <limits.h>

/* While several tenants have jobs, each gets at most the work limit of a step divided by this, even if the others need
 * less. A tenant with few sequences gets only one token of each from a step, so it needs the steps to be short. */
#define SHARED_WORK_DIVISOR 8

/* A tenant gets this many rows whatever their work, since fewer would take nearly as long. */
#define MIN_ROWS 16

/* For the same reason, a prompt is not cut into smaller pieces than these just to keep all stages busy. */
#define CPU_MIN_PIECE_ROWS MIN_ROWS
#define GPU_MIN_PIECE_ROWS 128

/* One step's even part of the work, if the replica has pipeline stages. Each limit is the total of all steps in flight
 * and all that is ready, divided by the stages. The rows may include some that will have to wait for pages, so the
 * completions that are decoding have a limit of their own. */
struct even_part {
    int rows, decoding;
};

/* The sequences that have been chosen for a step so far, and its totals. A sequence that has been preempted since is
 * still listed and counted, but its `chosen_rows` is 0. */
struct selection {
    struct sequence *sequences[DECODER_MAX_STEP_SEQUENCES];
    int count, rows, cells;
    size_t penalty_bytes;
    int decoding; /* how many of the sequences are: see sequence_is_decoding */
    struct even_part even;
};

static void fail_cache_too_small(const struct step_scheduler *scheduler, struct sequence *sequence)
{
    const struct cache *cache = &scheduler->cache;
    size_t needed = cache_min_size(cache, sequence), limit = cache_limit(cache);
    const char *advice = limit == cache->budget ? "raise --kv-cache-memory"
                         : needed <= limit      ? "see whether another program is using the memory"
                         : device_is_gpu(scheduler->model->device)
                             ? "raise --ranks-per-replica, or lower --adapter-memory"
                             : "raise --host-memory or --ranks-per-replica, or lower --adapter-memory";
    sequence->job->failed = true;
    error_set(&sequence->job->error, ERROR_SERVER,
              "a sequence of %d tokens does not fit in the KV cache: it needs %s, and the cache may have %s; %s",
              sequence->length + 1, text_size((double)needed).text, text_size((double)limit).text, advice);
}

void step_scheduler_halve_rows(struct step_scheduler *scheduler, int rows)
{
    scheduler->max_rows = rows / 2;
    log_debug("memory is short, so a step of decoding has %d rows at most", scheduler->max_rows);
}

/* The last resort for a sequence that does not fit even alone: the cache grows into the headroom that it has been
 * leaving free for the pass buffer (model/memory/pool.h). It takes `training_headroom` first, so the next training pass
 * may preempt sequences to get that memory back. If that is not enough, it takes `decode_headroom` too, and halves the
 * rows of a step so that the step needs a smaller pass buffer. */
static bool take_headroom(struct step_scheduler *scheduler, const struct sequence *sequence)
{
    struct memory_pool *pool = &scheduler->model->pool;
    pool->training_headroom = 0;
    if (cache_reserve(&scheduler->cache, sequence, 0))
        return true;
    if (scheduler->max_rows == 1)
        return false;
    size_t decode_headroom = pool->decode_headroom;
    pool->decode_headroom = 0;
    bool found = cache_reserve(&scheduler->cache, sequence, 0);
    if (found)
        step_scheduler_halve_rows(scheduler, scheduler->max_rows);
    else
        pool->decode_headroom = decode_headroom;
    return found;
}

/* Returns whether the sequence would not fit even if it had all the memory besides the adapters. */
static bool can_never_fit(const struct step_scheduler *scheduler, const struct sequence *sequence)
{
    const struct pages *pages = &scheduler->cache.pages;
    const struct memory_pool *pool = &scheduler->model->pool;
    struct page_counts needed = pages_needed(pages, sequence);
    return !pages_allow(pages, needed) || pages_size_of(pages, needed) + pool->adapters > pool->capacity;
}

/* Gives a sequence the pages and the state that its tokens need, or returns false. The sequence's job fails if waiting
 * would not help. */
static bool allocate_pages(struct step_scheduler *scheduler, struct sequence *sequence)
{
    int chosen = sequence->job->queue->round.sequences;
    if (chosen == 0 && can_never_fit(scheduler, sequence)) {
        fail_cache_too_small(scheduler, sequence); /* at once, so that it preempts nobody in vain */
        return false;
    }
    /* A prompt, or a completion that has no pages yet, must leave a free page for each older sequence of its tenant in
     * the round, since it would be preempted as soon as one of those needed a page. */
    struct page_counts missing = pages_missing(&scheduler->cache.pages, sequence);
    bool is_new = (!sequence_has_pages(sequence) || sequence_is_prompt(sequence)) &&
                  missing.of[PAGE_FULL] + missing.of[PAGE_WINDOW] > 0;
    if (!preemption_make_room(&scheduler->cache, &scheduler->queues, sequence, is_new ? chosen : 0)) {
        if (!sequence_shares_priority(sequence, job_queues_priority(&scheduler->queues)))
            return false;
        if (!take_headroom(scheduler, sequence)) {
            fail_cache_too_small(scheduler, sequence);
            return false;
        }
    }
    pages_allocate(&scheduler->cache.pages, sequence);
    return true;
}

/* Gives a prompt that has no pages those that the prefix cache has for it. */
static void match_prefix(struct cache *cache, struct decode_job *job)
{
    struct sequence *prompt = job->sequences;
    /* A model with recurrent layers needs a spare state slot to resume from a cached state. */
    if (prompt->length >= KV_PAGE)
        cache_add_spare_state(cache);
    /* The match stops at `next_output`, because cached positions are not computed and so yield no logits. */
    pages_match_prefix(&cache->pages, prompt, job->next_output);
    if (!job->prefill_begun)
        job->cached_tokens = prompt->computed;
}

/* Returns the job's first unfinished completion from `completion` on, or NULL. */
static struct sequence *first_unfinished(const struct decode_job *job, struct sequence *completion)
{
    for (; completion <= job->sequences + job->sampling.completion_count; completion++)
        if (!completion->finished)
            return completion;
    return NULL;
}

/* Returns the tenant's oldest sequence that is ready to be computed and not yet chosen, or NULL. A job's completions
 * are ready once an earlier step has finished its prompt. */
static struct sequence *next_sequence(struct cache *cache, const struct job_queue *queue)
{
    struct sequence *last = queue->round.last;
    struct sequence *next = last && !sequence_is_prompt(last) ? first_unfinished(last->job, last + 1) : NULL;
    for (struct decode_job *job = last ? TAILQ_NEXT(last->job, link) : TAILQ_FIRST(&queue->jobs); job && !next;
         job = TAILQ_NEXT(job, link)) {
        if (decode_job_has_ended(job))
            continue;
        struct sequence *prompt = job->sequences;
        if (!sequence_has_pages(prompt))
            match_prefix(cache, job);
        next = prompt->computed < prompt->length ? prompt : first_unfinished(job, prompt + 1);
    }
    return next;
}

/* Uploading the lists of penalties is work too, and has a limit of its own. */
static bool has_all_its_work(const struct step_scheduler *scheduler, const struct step_share *share)
{
    int tenants = scheduler->queues.count;
    int64_t max_work = scheduler->work.step_limit / (tenants > 1 ? MAX(tenants, SHARED_WORK_DIVISOR) : 1);
    return (share->work >= max_work && share->rows >= MIN_ROWS) ||
           share->penalty_bytes >= MAX_STEP_PENALTY_BYTES / (size_t)tenants;
}

/* Returns whether the step, and a tenant's share of it, have room for a row with any number of cells. */
static bool has_room(const struct step_scheduler *scheduler, const struct selection *selection,
                     const struct step_share *share)
{
    int tenants = scheduler->queues.count, max_cells = MAX_STEP_CELLS - SAMPLING_MAX_POSITION_CELLS;
    return selection->rows < scheduler->max_rows && selection->cells <= max_cells &&
           selection->penalty_bytes < MAX_STEP_PENALTY_BYTES && share->cells <= max_cells / tenants &&
           !has_all_its_work(scheduler, share);
}

/* Adds the round's next sequence to the step and returns it, or else returns NULL. The round passes over sequences that
 * are left to other steps in flight, but not over one that needs pages before the younger ones get any. */
static struct sequence *choose_sequence(struct step_scheduler *scheduler, struct selection *selection,
                                        struct job_queue *queue)
{
    struct round *round = &queue->round;
    while (selection->count < DECODER_MAX_STEP_SEQUENCES &&
           round->sequences < DECODER_MAX_STEP_SEQUENCES * scheduler->model->shard.stages) {
        struct sequence *sequence = next_sequence(&scheduler->cache, queue);
        if (!sequence)
            return NULL;
        bool is_decoding = sequence_is_decoding(sequence);
        bool is_left = is_decoding && (sequence->awaits_token || selection->decoding == selection->even.decoding);
        if (!is_left && (sequence->awaits_token || !allocate_pages(scheduler, sequence)))
            return NULL;
        *round = (struct round){sequence, round->sequences + 1};
        if (!is_left) {
            selection->decoding += is_decoding;
            return selection->sequences[selection->count++] = sequence;
        }
    }
    return NULL;
}

/* Returns whether the round stands at a completion whose job's other completions can still be computed. */
static bool can_go_on(const struct round *round)
{
    if (!round->last || sequence_is_prompt(round->last) || decode_job_has_ended(round->last->job))
        return false;
    const struct sequence *prompt = round->last->job->sequences;
    return prompt->computed == prompt->length;
}

/* Chooses the tenant's first sequence in this step: the next of its round, or else the first of a new round. */
static struct sequence *choose_first_sequence(struct step_scheduler *scheduler, struct selection *selection,
                                              struct job_queue *queue)
{
    struct sequence *sequence = can_go_on(&queue->round) ? choose_sequence(scheduler, selection, queue) : NULL;
    if (sequence)
        return sequence;
    queue->round = (struct round){0};
    return choose_sequence(scheduler, selection, queue);
}

/* Counts the penalties, if there are any, of the draw at a row that has been chosen. */
static void count_penalties(const struct step_scheduler *scheduler, struct selection *selection,
                            const struct sequence *sequence)
{
    const struct row_penalties *penalties = sequence_penalties(sequence);
    if (!penalties)
        return;
    struct step_share *share = &sequence->job->queue->share;
    size_t bytes = penalty_lists_size(penalties, share->last_penalized != sequence->job);
    share->last_penalized = sequence->job;
    selection->penalty_bytes += bytes;
    share->penalty_bytes += bytes;
    share->work += work_of_penalties(&scheduler->work, bytes);
}

/* Chooses one more row for the tenant, or returns false if it gets no more in this step. */
static bool choose_row(struct step_scheduler *scheduler, struct selection *selection, struct job_queue *queue)
{
    struct step_share *share = &queue->share;
    struct sequence *sequence = share->rows > 0 ? queue->round.last : NULL;
    bool was_preempted = sequence && sequence->chosen_rows == 0;
    if (was_preempted || !has_room(scheduler, selection, share))
        return false;
    bool continues =
        sequence && sequence->computed + sequence->chosen_rows < pages_segment_end(&scheduler->cache.pages, sequence);
    int min_piece_rows = device_is_gpu(scheduler->model->device) ? GPU_MIN_PIECE_ROWS : CPU_MIN_PIECE_ROWS;
    if (selection->rows >= selection->even.rows && !(continues && sequence->chosen_rows < min_piece_rows))
        return false;
    if (!continues)
        sequence = sequence ? choose_sequence(scheduler, selection, queue)
                            : choose_first_sequence(scheduler, selection, queue);
    if (!sequence)
        return false;
    int position = sequence->computed + sequence->chosen_rows++;
    struct wanted_cells cells = sequence_wanted_cells(sequence, position);
    selection->rows++;
    selection->cells += wanted_cells_count(cells);
    share->rows++;
    share->cells += wanted_cells_count(cells);
    share->work += work_of_row(&scheduler->work, position, cells, sequence->chosen_rows == 1) +
                   work_of_image(&scheduler->model->config, sequence->job->sampling.images, position);
    if (cells.next)
        count_penalties(scheduler, selection, sequence);
    return true;
}

static void choose_rows(struct step_scheduler *scheduler, struct selection *selection)
{
    struct job_queues *queues = &scheduler->queues;
    struct job_queue *queue;
    TAILQ_FOREACH (queue, &queues->list, link)
        queue->share = (struct step_share){0};
    queue = TAILQ_FIRST(&queues->list);
    for (uint64_t skipped = scheduler->steps++ % (uint64_t)queues->count; skipped > 0; skipped--)
        queue = TAILQ_NEXT(queue, link);
    for (int incomplete = queues->count; incomplete > 0;) {
        if (!queue->share.is_complete && !choose_row(scheduler, selection, queue)) {
            queue->share.is_complete = true;
            incomplete--;
        }
        queue = TAILQ_NEXT(queue, link) ? TAILQ_NEXT(queue, link) : TAILQ_FIRST(&queues->list);
    }
    TAILQ_FOREACH (queue, &queues->list, link)
        if (!has_all_its_work(scheduler, &queue->share))
            queue->round = (struct round){0};
}

static struct even_part find_even_part(const struct job_queues *queues, int stages)
{
    if (stages == 1)
        return (struct even_part){INT_MAX, INT_MAX};
    int64_t rows = 0;
    int decoding = 0;
    for (const struct decode_job *job = NULL; (job = job_queues_next(queues, job));) {
        const struct sequence *prompt = job->sequences;
        if (decode_job_has_ended(job))
            continue;
        rows += job->rows_in_flight + prompt->length - prompt->computed;
        for (int i = 1; prompt->computed == prompt->length && i <= job->sampling.completion_count; i++) {
            const struct sequence *completion = &job->sequences[i];
            decoding += sequence_is_decoding(completion);
            if (!completion->finished && !completion->awaits_token)
                rows += completion->length - MAX(completion->computed, prompt->length);
        }
    }
    return (struct even_part){(int)MIN(CEIL_DIV(rows, stages), INT_MAX), CEIL_DIV(decoding, stages)};
}

void step_scheduler_next(struct step_scheduler *scheduler, struct step *out)
{
    struct selection selection = {.even = find_even_part(&scheduler->queues, scheduler->model->shard.stages)};
    choose_rows(scheduler, &selection);

    step_clear(out, &scheduler->cache.pages);
    /* A tenant's segments lie side by side, so that the rows of one adapter form few spans. */
    for (struct job_queue *queue = TAILQ_FIRST(&scheduler->queues.list); queue; queue = TAILQ_NEXT(queue, link)) {
        out->work += queue->share.work;
        for (int i = 0; i < selection.count; i++)
            if (selection.sequences[i]->job->queue == queue && selection.sequences[i]->chosen_rows > 0)
                step_add_segment(out, selection.sequences[i]);
    }
    outputs_attach(&out->outputs, &out->batch, unembed_chunk_rows(scheduler->model, out->outputs.chooses_tokens));
    out->batch.padded_for_graph = graphs_can_run(scheduler->model, &out->batch);
}
